//! The memory that one run of a template may take.
//!
//! Every new string and container is admitted here. None may be larger than the limit when written out,
//! so nothing that works on one needs more than a multiple of it. Nor may all that are still in use.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Mutex};

use minijinja::Value;
use minijinja::value::ValueKind;

use super::values::{self, BYTES_PER_VALUE, Container};
use super::{Result, invalid};

const OWN_BYTES: usize = 16 << 20;
const BYTES_PER_BYTE: usize = 8;
/// Shorter strings cost no more than the place that holds them.
const MIN_STRING_BYTES: usize = 32;
const MIN_BYTES_BETWEEN_SWEEPS: usize = 1 << 20;

pub struct Budget {
    limit: usize,
    ledger: Mutex<Ledger>,
}

/// A value that only the ledger still refers to is out of use.
#[derive(Default)]
struct Ledger {
    /// By address.
    strings: HashMap<usize, Arc<str>>,
    /// Newest last.
    containers: Vec<Arc<Container>>,
    held: usize,
    next_sweep: usize,
    /// Output, captured or not, which is never given back.
    spent: usize,
}

impl Budget {
    pub fn for_input(bytes: usize) -> Self {
        Self { limit: OWN_BYTES + BYTES_PER_BYTE * bytes, ledger: Mutex::default() }
    }

    /// To be asked before something is built that may be far larger than its parts.
    pub fn allow(&self, bytes: usize) -> Result<()> {
        if bytes <= self.limit {
            return Ok(());
        }
        let own = OWN_BYTES >> 20;
        Err(invalid(format!(
            "it needs more memory than {own} MiB and {BYTES_PER_BYTE} times the conversation"
        )))
    }

    pub fn spend(&self, bytes: usize) -> Result<()> {
        let mut ledger = self.ledger.lock().expect("one thread uses it");
        ledger.spent = ledger.spent.saturating_add(bytes);
        self.allow(ledger.spent)
    }

    /// The value, with any lazy sequence worked out.
    pub fn admit(&self, value: &Value) -> Result<Value> {
        if is_namespace(value) { Ok(value.clone()) } else { self.admit_inner(value) }
    }

    /// For a part of another value. A namespace could grow after that was measured.
    pub fn admit_inner(&self, value: &Value) -> Result<Value> {
        match value.kind() {
            ValueKind::String if values::size(value) >= MIN_STRING_BYTES => {
                let text = Arc::<str>::try_from(value.clone())?;
                let (address, bytes) = (text.as_ptr().addr(), text.len());
                self.allow(bytes)?;
                self.enter(|ledger| ledger.strings.insert(address, text).map_or(bytes, |_| 0))?;
                Ok(value.clone())
            }
            _ if value.downcast_object_ref::<Container>().is_some() => Ok(value.clone()),
            _ if is_namespace(value) => Err(invalid("a namespace is nested in another value")),
            ValueKind::Seq | ValueKind::Iterable | ValueKind::Map => self.admit_container(value),
            _ => Ok(value.clone()),
        }
    }

    fn admit_container(&self, value: &Value) -> Result<Value> {
        let mut bytes = 0;
        let mut part = |part: &Value| {
            let part = self.admit_inner(part)?;
            bytes += BYTES_PER_VALUE + values::size(&part);
            self.allow(bytes).map(|()| part)
        };
        let container = Arc::new(if value.kind() == ValueKind::Map {
            let entries = value.try_iter()?.map(|key| Ok((part(&key)?, part(&value.get_item(&key)?)?)));
            Container::map(entries.collect::<Result<_>>()?)?
        } else {
            Container::list(value.try_iter()?.map(|item| part(&item)).collect::<Result<_>>()?)?
        });
        self.enter(|ledger| {
            ledger.containers.push(container.clone());
            container.own_bytes()
        })?;
        Ok(Value::from_dyn_object(container))
    }

    /// `add` gives the bytes that it has added.
    fn enter(&self, add: impl FnOnce(&mut Ledger) -> usize) -> Result<()> {
        let mut ledger = self.ledger.lock().expect("one thread uses it");
        let added = add(&mut ledger);
        ledger.held += added;
        if ledger.held < ledger.next_sweep {
            return Ok(());
        }
        ledger.sweep();
        self.allow(ledger.held)
    }
}

impl Ledger {
    fn sweep(&mut self) {
        // Newest first, since a container that goes lets go of older ones.
        self.containers.reverse();
        self.containers.retain(|container| Arc::strong_count(container) > 1);
        self.containers.reverse();
        self.strings.retain(|_, text| Arc::strong_count(text) > 1);
        let strings = self.strings.values().map(|text| text.len());
        self.held = strings.chain(self.containers.iter().map(|container| container.own_bytes())).sum();
        self.next_sweep = self.held + MIN_BYTES_BETWEEN_SWEEPS.max(self.held / 2);
    }
}

/// MiniJinja keeps the type private.
pub fn is_namespace(value: &Value) -> bool {
    let type_of = |value: &Value| value.as_object().map(|object| object.type_name());
    static SAMPLE: LazyLock<Value> =
        LazyLock::new(|| minijinja::functions::namespace(None).unwrap_or_default());
    type_of(value) == type_of(&SAMPLE)
}
