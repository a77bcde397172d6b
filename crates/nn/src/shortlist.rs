//! Shortlists of logits that are on a card.

use cubecl::client::Client;
use cubecl::server::Handle;
use portfire_core::Shortlist;
use portfire_kernels::Gpu;

use crate::{Error, Result};

/// As `portfire_cpu::shortlists`. The work is queued here, and what this gives waits for it.
pub fn shortlists_on_card<'a>(
    (gpu, reader): (&Gpu, &'a Client),
    logits: &Handle,
    vocabulary: usize,
    apart: &[Vec<u32>],
    count: usize,
) -> impl FnOnce() -> Result<Vec<Shortlist>> + use<'a> {
    let lists = portfire_kernels::shortlists(gpu, logits, vocabulary, apart, count);
    let read = reader.read_async(lists.buffers.to_vec());
    move || {
        let read = cubecl::future::block_on(read).map_err(Error::new)?;
        let [set_apart, best]: [Vec<f32>; 2] = [0, 1].map(|part| bytemuck::pod_collect_to_vec(&read[part]));
        Ok(lists.parse([&set_apart, &best]))
    }
}
