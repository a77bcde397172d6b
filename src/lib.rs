//! Portfire.
