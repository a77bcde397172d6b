//! Running the kernels' self-test on a chosen device.

use portfire_devices::Card;
use portfire_nn::selftest::{Case, cases};
use portfire_nn::{Kernels, Placement};

use crate::error::guarded;
use crate::{DeviceChoice, Error, Result, device};

pub struct SelfTest {
    pub card: Card,
    placement: Placement,
}

pub struct Verdict {
    pub name: String,
    pub tolerance: f64,
    /// The case's error, or why it could not run.
    pub error: Result<f64>,
}

impl Verdict {
    pub fn passed(&self) -> bool {
        self.error.as_ref().is_ok_and(|&error| error <= self.tolerance)
    }
}

impl SelfTest {
    pub fn open(choice: &DeviceChoice, kernels: Kernels) -> Result<Self> {
        guarded(|| {
            let [card] = device::choose(choice)?
                .try_into()
                .map_err(|_| Error::Input("the self-test takes one device".into()))?;
            Ok(Self { placement: device::open(&card, kernels)?, card })
        })
    }

    /// Runs the cases whose names contain `filter`, each as the iterator reaches it.
    pub fn run(&self, filter: &str) -> impl Iterator<Item = Verdict> {
        let mut cases = cases(&self.placement, &self.card);
        cases.retain(|case| case.name.contains(filter));
        #[cfg(feature = "gpu")]
        if let Some(gpu) = self.placement.gpu() {
            let _waiting = crate::progress::begin("compiling kernels");
            let rehearse = |case: &Case| drop(guarded(|| Ok(case.error(&self.placement))));
            portfire_nn::compile_ahead(&gpu.client, || {
                cases.iter().filter(|case| !case.reads_back).for_each(rehearse)
            });
        }
        cases.into_iter().map(|case: Case| {
            let error = guarded(|| Ok(case.error(&self.placement)));
            Verdict { name: case.name, tolerance: case.tolerance, error }
        })
    }
}
