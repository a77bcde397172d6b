//! Writes out chosen launches with their memory, for `scripts/emulate-amd-code`.
//!
//! A launch is a folder with `launch.json`, `kernel.hip`, and `ADDRESS.before` and `ADDRESS.after` for
//! each allocation that an argument points into. Those files leave out the poison at their end.

use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{fs, process, slice};

use crate::card::Card;
use crate::error::Result;
use crate::execute::Launch;
use crate::memory::{Buffer, PAGE, POISON};
use crate::settings::settings;

pub struct Dump<'a> {
    folder: PathBuf,
    buffers: Vec<&'a Buffer>,
}

impl<'a> Dump<'a> {
    /// Writes what the launch starts from, if it is one of those chosen.
    pub fn begin(launch: &Launch, buffers: impl Iterator<Item = &'a Buffer>) -> Result<Option<Self>> {
        static LAUNCHES: AtomicUsize = AtomicUsize::new(0);
        let (settings, kernel) = (settings()?, launch.kernel);
        let is_chosen = || settings.dump_only.split(',').any(|start| kernel.name.starts_with(start));
        let Some(root) = settings.dump.as_ref().filter(|_| is_chosen()) else { return Ok(None) };

        let is_reached = |buffer: &&Buffer| launch.pointers().any(|(_, address)| buffer.holds(address, 0));
        let folder = root.join(format!("{}-{:06}", process::id(), LAUNCHES.fetch_add(1, Ordering::Relaxed)));
        let dump = Self { folder, buffers: buffers.filter(is_reached).collect() };
        fs::create_dir_all(&dump.folder)?;
        fs::write(dump.folder.join("kernel.hip"), &kernel.source)?;
        fs::write(dump.folder.join("launch.json"), dump.describe(launch)?)?;
        dump.write_memory("before")?;
        Ok(Some(dump))
    }

    pub fn finish(self) -> Result {
        self.write_memory("after")
    }

    fn describe(&self, launch: &Launch) -> Result<String> {
        let Launch { kernel, grid, block, shared_bytes, arguments } = launch;
        let (name, target) = (&kernel.name, &Card::get(kernel.card)?.target);
        let allocations: Vec<_> = self.buffers.iter().map(|buffer| [buffer.start, buffer.size]).collect();
        // Rust prints lists of numbers as JSON has them.
        Ok(format!(
            r#"{{"name": "{name}", "target": "{target}", "grid": {grid:?}, "block": {block:?},
"shared": {shared_bytes}, "arguments": {arguments:?}, "allocations": {allocations:?}}}"#
        ))
    }

    fn write_memory(&self, moment: &str) -> Result {
        for buffer in &self.buffers {
            // SAFETY: a live buffer is mapped throughout, and no kernel runs while the runtime is locked.
            let bytes = unsafe { slice::from_raw_parts(buffer.start as *const u8, buffer.size) };
            // Most of one of CubeCL's pools has never been written.
            let last_used = bytes.chunks(PAGE).rposition(|page| page != &[POISON; PAGE][..page.len()]);
            let length = last_used.map_or(0, |page| bytes.len().min((page + 1) * PAGE));
            fs::write(self.folder.join(format!("{}.{moment}", buffer.start)), &bytes[..length])?;
        }
        Ok(())
    }
}
