use portfire_devices::{Backend, DeviceChoice, Error, Kind, Request, choose};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

#[test]
fn names_parse() {
    let named = |backend, index| Ok(Request::Named { backend, index });
    assert_eq!("auto".parse(), Ok(Request::default()));
    assert_eq!("cpu".parse(), named(Backend::Cpu, None));
    assert_eq!("cuda".parse(), named(Backend::Cuda, None));
    assert_eq!("hip:1".parse(), named(Backend::Hip, Some(1)));
    assert_eq!("ROCm:1".parse(), named(Backend::Hip, Some(1)));
    assert_eq!(" Vulkan:12\r\n".parse(), named(Backend::Vulkan, Some(12)));
}

#[test]
fn other_text_is_refused() {
    for text in ["", "gpu", "auto:0", "cpu:1", "cuda:", ":0", "hip:-1", "hip:0:1", "hip:99999999999999999999"]
    {
        assert_eq!(text.parse::<Request>(), Err(Error::UnknownDevice(text.into())));
    }
    for list in ["auto,cpu", "cpu,cuda", "cuda,cpu,cpu"] {
        assert_eq!(list.parse::<DeviceChoice>(), Err(Error::BadList(list.into())));
    }
    assert_eq!("hip:0, HIP:1+cpu".parse::<DeviceChoice>().unwrap().to_string(), "hip:0,hip:1,cpu");
}

#[test]
fn the_processor_is_always_there() {
    let card = choose(&"cpu".parse().unwrap()).unwrap();
    assert_eq!((card.to_string().as_str(), card.kind), ("cpu", Kind::Processor));
    assert!((1..card.memory).contains(&card.free_memory()));
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn a_request_reads_back_as_it_prints(text in "auto|cpu|(cuda|hip|vulkan)(:(0|[1-9][0-9]{0,8}))?") {
        prop_assert_eq!(text.parse::<Request>().unwrap().to_string(), text);
    }

    #[test]
    fn any_text_is_a_request_or_is_quoted_in_the_error(text in "(cuda|hip|cpu)?[:,]?\\PC{0,6}") {
        match text.parse::<Request>() {
            Ok(request) => prop_assert_eq!(request.to_string().parse(), Ok(request)),
            Err(error) => prop_assert!(error.to_string().contains(&text)),
        }
    }
}
