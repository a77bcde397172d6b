//! Who may reuse whose prefixes.

use std::sync::Arc;

/// Sequences share pages only within an equal scope, so that nobody learns what another has sent.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Scope(Arc<[u8]>);

impl Scope {
    pub fn new(name: &[u8]) -> Self {
        Self(name.into())
    }
}
