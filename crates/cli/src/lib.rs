//! The portfire command.
