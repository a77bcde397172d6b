//! Times each hot kernel on a GPU, against its limit, its plain reference and Burn's built-in operation.
//! Every timed output is checked against the reference's.
//!
//!     cargo bench --bench kernels -- [DEVICE] [--only TEXT] [--sweep]
//!
//! `--sweep` times each candidate shape, in place of the reference and the built-in.

mod attention;
mod matmuls;

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use burn::tensor::{Device, Tensor, TensorData, capture};
use portfire_formats::{DType, RawTensor};
use portfire_nn::{HotKernel, Kernels, Placement, copy_bandwidth};

/// Runs one call for each of its copies of the data, and gives the first one's output.
type Calls = Box<dyn FnMut() -> Tensor<2>>;

trait Workload {
    fn name(&self) -> String;
    /// The least that one call must read, and its floating-point operations.
    fn bytes_and_operations(&self) -> (f64, f64);
    fn prepare(&self, placement: &Placement, copies: usize) -> Calls;
    /// The nearest operation of Burn's own, in f16.
    fn built_in(&self, device: &Device) -> Calls;
    fn kernel(&self) -> HotKernel;
}

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let choice = arguments.first().filter(|first| !first.starts_with('-')).map_or("auto", String::as_str);
    let only = arguments.iter().skip_while(|word| *word != "--only").nth(1).map_or("", String::as_str);
    let sweeps = arguments.iter().any(|word| word == "--sweep");

    let card = portfire_engine::device::choose(&choice.parse()?)?.remove(0);
    let fused = portfire_engine::device::open(&card, Kernels::Fused)?;
    let gpu = fused.gpu().context("these kernels need a GPU")?;
    ensure!(!card.simulated, "{card} is simulated, so its times would mean nothing");
    let plain = Placement::new(fused.device.clone(), Kernels::Plain);
    let bandwidth = copy_bandwidth(gpu, 1 << 30)?;
    println!("{}, {}: a copy moves {:.0} GB/s\n", card.description(), card.runtime, bandwidth / 1e9);
    println!(
        "| Work | µs | GB/s | Of the copy | TFLOP/s | {} |",
        if sweeps { "Shape" } else { "Reference, µs | Burn, µs" }
    );
    println!("|{}", " --- |".repeat(if sweeps { 6 } else { 7 }));

    for work in matmuls::all().into_iter().chain(attention::all()).filter(|work| work.name().contains(only)) {
        let (bytes, operations) = work.bytes_and_operations();
        let row = |seconds: f64| {
            let (micros, rate, teraflops) = (seconds * 1e6, bytes / seconds, operations / seconds / 1e12);
            let share = 100.0 * rate / bandwidth;
            format!("| {} | {micros:.1} | {:.0} | {share:.0}% | {teraflops:.0} |", work.name(), rate / 1e9)
        };
        let mut reference = work.prepare(&plain, 1);
        let want = reference();
        if sweeps {
            for shape in gpu.candidates(work.kernel()) {
                let placement = fused.map_gpu(|gpu| gpu.with_shape(shape));
                println!("{} {shape} |", row(time_fused(&*work, &placement, &want)?));
            }
        } else {
            let [reference, built_in] = [reference, work.built_in(&fused.device)]
                .map(|mut calls| 1e6 * median_seconds(&fused.device, 3, || drop(calls())));
            println!("{} {reference:.0} | {built_in:.0} |", row(time_fused(&*work, &fused, &want)?));
        }
        fused.device.memory_cleanup();
    }
    Ok(())
}

/// Seconds for one call, replayed in a graph as the engine does.
fn time_fused(work: &dyn Workload, placement: &Placement, want: &Tensor<2>) -> Result<f64> {
    // Enough copies that no cache of the card's holds the data from one call to its next.
    let copies = (3e8 / work.bytes_and_operations().0).ceil().min(32.0) as usize;
    let mut graph = capture(&placement.device, work.prepare(placement, copies));
    // SAFETY: the closure owns every buffer that the graph uses, and one thread drives the device.
    let seconds = median_seconds(&placement.device, 10, || _ = unsafe { graph.replay() });
    let norm = |x: Tensor<2>| (x.clone() * x).sum().into_scalar::<f32>().sqrt();
    let error = norm(graph.output().clone() - want.clone()) / norm(want.clone());
    ensure!(error < 0.01, "{} differs from its reference by {error} of its size", work.name());
    Ok(seconds / copies as f64)
}

fn median_seconds(device: &Device, calls: usize, mut call: impl FnMut()) -> f64 {
    let mut times = [0.0; 5].map(|_| {
        let start = Instant::now();
        (0..calls).for_each(|_| call());
        device.sync().expect("the device works");
        start.elapsed().as_secs_f64() / calls as f64
    });
    times.sort_by(f64::total_cmp);
    times[2]
}

/// Values of about unit size. Rows repeat after a while, so that a large tensor is quick to make.
fn noise(rows: usize, columns: usize, device: &Device) -> Tensor<2> {
    let distinct = rows.min(509);
    let values = RawTensor::random(DType::F32, distinct, columns, 1).to_f32();
    let block = Tensor::<2>::from_data(TensorData::new(values, [distinct, columns]), device);
    block.repeat_dim(0, rows.div_ceil(distinct)).narrow(0, 0, rows) * 1.0
}
