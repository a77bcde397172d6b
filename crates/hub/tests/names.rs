//! What is a hub name, and which revision it gives.

use std::path::{Component, Path};

use portfire_formats::Checkpoint;
use portfire_hub::Name;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::mock::{NAME, commit};
use crate::{OFFLINE, World, vetting};

#[test]
fn paths_are_not_hub_names() {
    for name in ["gpt2", "a/b", "a/b:Q8_0", "a/b@v1.0", "a/b@refs/pr/1:Q8_0/m.gguf"] {
        assert!(Name::parse(name).is_some(), "{name}");
    }
    let paths = ["", "./m", "/m", "a/b/c", "a/m.gguf", "two words", r"C:\m", "C:/m", "src", "src:Q8_0"];
    for name in paths.into_iter().chain(["a/b@", "a/b@../c", "a/b@c/../../d", "a/b@/c", "a/b:"]) {
        assert_eq!(Name::parse(name), None, "{name}");
    }
}

#[test]
fn each_revision_gives_its_own_files_online_and_offline() {
    let world = World::new();
    let mut files = world.mock.state().files.clone();
    files.insert("config.json".into(), br#"{"model_type": "mistral"}"#.into());
    let pinned = commit(&files);
    world.mock.state().branches.insert("refs/pr/1".into(), files);
    let cases = [("refs/pr/1", "mistral"), ("main", "llama"), (&pinned, "mistral")];
    for variables in [&[][..], &[OFFLINE]] {
        for (revision, model_type) in cases {
            let location = world.locate(&format!("{NAME}@{revision}"), variables).unwrap();
            assert_eq!(
                Checkpoint::at(location, &[]).unwrap().config().model_type(),
                model_type,
                "{revision}"
            );
        }
        assert_eq!(world.open(variables).config().model_type(), "llama");
    }
    assert_eq!(world.downloads("model.safetensors"), [0]);
    world.refuses("owner/model@v2", &[], &["no branch, tag or commit called `v2`"]);
    world.refuses("owner/model@v2", &[OFFLINE], &["owner/model@v2 is not in the cache"]);
}

#[test]
fn main_falls_back_on_its_own_past_and_never_on_another_branch() {
    let file = vetting::gguf("llama", 0, 0);
    let world = World::with(&[("m-Q4_0.gguf", &file)]);
    world.locate("owner/model:Q4_0", &[]).unwrap();
    for name in ["m-Q5_0.gguf", "m-Q6_K.gguf"] {
        world.mock.state().branches.insert("dev".into(), [(name.into(), file.clone())].into());
        world.locate("owner/model@dev", &[]).unwrap();
    }
    world.mock.state().files.insert("m-Q8_0.gguf".into(), file);
    world.locate("owner/model:Q8_0", &[]).unwrap();
    world.locate("owner/model:Q4_0", &[OFFLINE]).unwrap();
    for name in ["owner/model:Q5_0", "owner/model:Q6_K", "owner/model@dev:Q4_0"] {
        world.refuses(name, &[OFFLINE], &["not in the cache"]);
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 5000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn no_name_leads_out_of_the_cache(text in r"a(a|é|/|\.|\.\.|@|:|\\){0,8}") {
        for part in Name::parse(&text).iter().flat_map(|name| name.to_string().split('@').map(String::from).collect::<Vec<_>>()) {
            prop_assert!(Path::new(&part).components().all(|step| matches!(step, Component::Normal(_))));
            prop_assert!(!part.is_empty() && !part.contains(['\\', ':']));
        }
    }
}
