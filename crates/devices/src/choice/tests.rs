use std::cell::Cell;

use super::*;
use crate::Backend::{Cpu, Cuda, Hip, Vulkan};
use crate::Kind::{Discrete, Integrated, Processor, Software};
use crate::Survey;

struct Listed {
    cards: Vec<Card>,
    vendors: Vec<Vendor>,
    started_vulkan: Cell<bool>,
}

impl Listed {
    /// With a processor, and cards of so many MiB.
    fn new(cards: &[(Backend, Kind, u64)], vendors: &[Vendor]) -> Self {
        let mut listed: Vec<Card> = Vec::new();
        for &(backend, kind, size) in cards.iter().chain(&[(Cpu, Processor, 65536)]) {
            let index = listed.iter().filter(|card| card.backend == backend).count();
            let (name, target, runtime) = ("Name".into(), "target".into(), "Runtime 1".into());
            let (memory, simulated, problem) = (size << 20, false, None);
            listed.push(Card {
                backend,
                index,
                name,
                target,
                kind,
                simulated,
                memory,
                runtime,
                kind_index: index,
                problem,
            });
        }
        Self { cards: listed, vendors: vendors.into(), started_vulkan: Cell::new(false) }
    }

    fn with_first_broken(mut self) -> Self {
        self.cards[0].problem = Some(Problem::new("it is broken", "mend it"));
        self
    }

    fn warnings(&self) -> Vec<String> {
        obstacles(self, backends_weighed(&automatic(self))).iter().map(Problem::to_string).collect()
    }
}

impl Machine for Listed {
    fn list(&self, backend: Backend) -> Listing {
        self.started_vulkan.update(|started| started || backend == Vulkan);
        let cards: Vec<_> = self.cards.iter().filter(|card| card.backend == backend).cloned().collect();
        if cards.is_empty() {
            Err(Problem::new(format!("{backend} is missing"), "install it"))
        } else {
            Ok(cards)
        }
    }

    fn vendors(&self) -> Vec<Vendor> {
        self.vendors.clone()
    }
}

#[test]
fn auto_weighs_kind_then_backend_then_memory() {
    let cases: [(&[_], _); 9] = [
        (&[], "cpu"),
        (&[(Vulkan, Software, 65536)], "cpu"),
        (&[(Vulkan, Software, 65536), (Vulkan, Integrated, 512)], "vulkan:1"),
        (&[(Hip, Integrated, 32768), (Hip, Discrete, 8192)], "hip:1"),
        (&[(Hip, Integrated, 4096), (Vulkan, Integrated, 16384)], "hip:0"),
        (&[(Hip, Integrated, 4096), (Vulkan, Integrated, 4096), (Vulkan, Discrete, 2048)], "vulkan:1"),
        (&[(Cuda, Discrete, 8192), (Vulkan, Discrete, 16384)], "cuda:0"),
        (&[(Cuda, Discrete, 8192), (Hip, Discrete, 24560)], "hip:0"),
        (&[(Cuda, Discrete, 24100), (Cuda, Discrete, 24200)], "cuda:0"),
    ];
    for (cards, expected) in cases {
        assert_eq!(automatic(&Listed::new(cards, &[])).to_string(), expected, "{cards:?}");
    }
}

#[test]
fn a_discrete_card_with_its_runtime_leaves_vulkan_unstarted() {
    let machine =
        Listed::new(&[(Hip, Discrete, 8192), (Vulkan, Discrete, 8192)], &[Vendor::Amd, Vendor::Intel]);
    assert!(machine.warnings().is_empty());
    assert!(!machine.started_vulkan.get());
}

#[test]
fn auto_passes_over_an_unusable_card_with_a_warning() {
    let machine =
        Listed::new(&[(Hip, Discrete, 8192), (Vulkan, Discrete, 8192)], &[Vendor::Amd]).with_first_broken();
    assert_eq!(automatic(&machine).to_string(), "vulkan:0");
    assert_eq!(machine.warnings(), ["cannot use hip:0 (Name): it is broken\n  mend it"]);
}

#[test]
fn a_missing_runtime_is_a_warning_only_beside_its_card() {
    assert!(Listed::new(&[], &[]).warnings().is_empty());
    let radeon = Listed::new(&[(Vulkan, Discrete, 8192)], &[Vendor::Amd]);
    assert_eq!(radeon.warnings(), ["this machine has an AMD GPU, but hip is missing\n  install it"]);
    assert_eq!(Listed::new(&[], &[Vendor::Nvidia]).warnings().len(), 2);
    // Mesa installs lavapipe whether or not it has a driver for the card.
    let arc = Listed::new(&[(Vulkan, Software, 8192)], &[Vendor::Intel]);
    assert!(arc.warnings()[0].contains("Vulkan offers only a software adapter"));
}

#[test]
fn a_named_device_is_that_device_or_an_error() {
    let cards =
        [(Hip, Discrete, 8192), (Hip, Integrated, 512), (Hip, Discrete, 4096), (Vulkan, Software, 512)];
    let machine = Listed::new(&cards, &[]).with_first_broken();
    let outcome = |backend, index| {
        named(&machine, backend, index).map_or_else(|e| e.to_string(), |card| card.to_string())
    };
    assert_eq!(outcome(Hip, None), "hip:2");
    assert_eq!(outcome(Hip, Some(1)), "hip:1");
    assert_eq!(outcome(Vulkan, None), "vulkan:0");
    assert_eq!(outcome(Hip, Some(0)), "it is broken\n  mend it");
    assert_eq!(outcome(Hip, Some(3)), "there is no such device\n  use hip:1 (Name) or hip:2 (Name)");
    assert_eq!(outcome(Cuda, None), "cuda is missing\n  install it");

    let broken = Listed::new(&cards[..1], &[]).with_first_broken();
    assert_eq!(named(&broken, Hip, None).unwrap_err().what, "it is broken");
    assert_eq!(named(&broken, Hip, Some(1)).unwrap_err().what, "it is broken");
}

#[test]
fn the_survey_tells_faults_from_backends_that_nothing_needs() {
    let survey = Survey::of(&Listed::new(&[(Vulkan, Discrete, 16384)], &[Vendor::Amd]));
    let report = survey.to_string();
    for part in [
        "  vulkan:0  Name (target, discrete, 16.0 GiB)\n",
        "Problems\n  this machine has an AMD GPU, but hip is missing\n    install it\n\n",
        "Not in use\n  cuda: cuda is missing\n    install it\n\n`auto` takes vulkan:0.",
    ] {
        assert!(report.contains(part), "{report}");
    }
    let json = serde_json::to_value(&survey).unwrap();
    assert_eq!(json["devices"][0]["device"], "vulkan:0");
    assert_eq!(json["devices"][0]["kernels"], "portable tiles");
    assert_eq!(json["problems"][0]["fix"], "install it");
}
