//! Keeps Burn's own products of f32 in f32. Where a card offers TF32, Burn would round both factors to 11 bits.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, PoisonError};

use cubecl::client::Client;
use cubecl::cuda::{CudaDevice, CudaRuntime};
use cubecl::ir::{ElemType, FloatKind};
use cubecl::server::Server;
use cubecl_common::device::{Device, DeviceService};
use cubecl_runtime::runtime::Runtime;

static OPENED: Mutex<BTreeSet<usize>> = Mutex::new(BTreeSet::new());

/// Opens an NVIDIA card as one that has no TF32. One that the program has opened itself stays as it is.
pub fn open_without_tf32(index: usize) {
    let mut opened = OPENED.lock().unwrap_or_else(PoisonError::into_inner);
    if !opened.insert(index) {
        return;
    }
    let id = CudaDevice::new(index).to_id();
    let server = <CudaRuntime as Runtime>::Server::init(id);
    let properties = Arc::as_ptr(&Server::utilities(&server).properties).cast_mut();
    // SAFETY: the server keeps the properties alive. No client has it yet, so nothing else can be reading them.
    unsafe { (*properties).features.types.elem.remove(&ElemType::Float(FloatKind::TF32)) };
    drop(Client::try_init(id, server));
}
