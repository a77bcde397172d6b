//! What each layer puts out, under its name in the checkpoint, to compare with another engine's.

use std::cell::RefCell;
use std::collections::HashMap;

use burn::tensor::Tensor;

type Outputs = HashMap<String, Tensor<2>>;

thread_local! {
    static OUTPUTS: RefCell<Option<Outputs>> = const { RefCell::new(None) };
}

/// The output of every embedding, norm and linear layer that `run` calls.
pub fn record(run: impl FnOnce()) -> Outputs {
    /// Ends the recording even if `run` panics.
    struct Recording;

    impl Drop for Recording {
        fn drop(&mut self) {
            OUTPUTS.set(None);
        }
    }

    let _recording = Recording;
    OUTPUTS.set(Some(Outputs::new()));
    run();
    OUTPUTS.take().unwrap_or_default()
}

/// Fused kernels skip what lies between layers, so `output` may compute it: it runs only when recording.
pub(crate) fn note(name: &str, output: impl FnOnce() -> Tensor<2>) {
    if OUTPUTS.with_borrow(Option::is_some) {
        let output = output();
        OUTPUTS
            .with_borrow_mut(|outputs| outputs.as_mut().map(|outputs| outputs.insert(name.into(), output)));
    }
}
