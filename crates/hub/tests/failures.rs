//! A hub that is busy, breaks off, or sends the wrong bytes.

use std::fs;
use std::time::{Duration, SystemTime};

use crate::mock::{NAME, etag};
use crate::{CONFIG, OFFLINE, World, weights};

const FILE: &str = "GET /owner/model/resolve";

#[test]
fn a_broken_connection_is_resumed() {
    let world = World::new();
    world.mock.state().breaks_after = Some(1000);
    world.open(&[]);
    assert_eq!(world.downloads("model.safetensors"), [0, 1000, 2000, 3000, 4000]);
}

#[test]
fn the_next_run_resumes_or_starts_again_as_the_server_allows() {
    for ignores_ranges in [false, true] {
        let world = World::new();
        world.mock.state().ignores_ranges = ignores_ranges;
        world.mock.state().breaks_at = Some(1500);
        world.refuses(NAME, &[], &["model.safetensors", "truncated at byte 1500"]);
        world.refuses(NAME, &[OFFLINE], &["not in the cache"]);
        world.mock.state().breaks_at = None;
        world.mock.state().requests.clear();
        world.open(&[]);
        assert_eq!(world.downloads("model.safetensors"), [1500]);
    }
}

#[test]
fn an_outage_is_named_unless_the_cache_serves() {
    let outages = [
        ((0, ""), "no connection"),
        ((503, ""), "answered 503"),
        ((403, ""), "refused access"),
        ((200, "<html>Sign in to the guest network</html>"), "did not answer with a list of files"),
    ];
    for (outage, words) in outages {
        let world = World::new();
        world.mock.state().outage = Some(outage);
        world.refuses(NAME, &[], &[NAME, words]);
        world.mock.state().outage = None;
        world.open(&[]);
        world.mock.state().outage = Some(outage);
        world.open(&[]);
    }
}

#[test]
fn each_request_is_tried_again_with_longer_pauses() {
    for request in ["/api/", "HEAD", FILE] {
        let world = World::new();
        world.mock.state().hiccups.extend([503, 429, 0, 502].map(|status| (request, status, String::new())));
        world.open(&[]);
        assert_eq!(world.pauses(), [1, 2, 4, 8], "{request}");
    }
}

#[test]
fn only_what_may_pass_is_tried_again_and_not_for_ever() {
    for (status, pauses) in [(503, 5), (403, 0), (404, 0), (501, 0)] {
        let world = World::new();
        world.mock.state().outage = Some((status, ""));
        world.refuses(NAME, &[], &[NAME]);
        assert_eq!(world.pauses().len(), pauses, "{status}");
    }
}

#[test]
fn the_pause_is_as_long_as_the_hub_asks() {
    let soon = httpdate::fmt_http_date(SystemTime::now() + Duration::from_secs(250));
    let cases = [
        ("Retry-After: 40".into(), 40..=40),
        (format!("Retry-After: {soon}"), 100..=250),
        ("Retry-After: whenever".into(), 1..=1),
        (r#"RateLimit: "resolvers";r=0;t=55"#.into(), 55..=55),
    ];
    for (header, seconds) in cases {
        let world = World::new();
        world.mock.state().hiccups.push_back((FILE, 429, format!("{header}\r\n")));
        world.open(&[]);
        assert!(matches!(world.pauses()[..], [pause] if seconds.contains(&pause)), "{header}");
    }
    let world = World::new();
    world.mock.state().hiccups.push_back((FILE, 429, "Retry-After: 86400\r\n".into()));
    world.refuses(NAME, &[], &["429", "try again in 86400 s"]);
    assert!(world.pauses().is_empty());
}

#[test]
fn a_cached_copy_serves_at_once_while_the_hub_is_down() {
    let world = World::new();
    world.open(&[]);
    world.mock.state().outage = Some((503, ""));
    world.open(&[]);
    assert!(world.pauses().is_empty());
}

#[test]
fn a_failed_update_falls_back_on_the_whole_old_version() {
    let world = World::new();
    world.open(&[]);
    let mut state = world.mock.state();
    state.files.insert("config.json".into(), br#"{"model_type": "mistral"}"#.into());
    state.files.insert("model.safetensors".into(), weights("other"));
    state.breaks_at = Some(100);
    state.hiccups.extend(vec![("HEAD", 503, String::new()); 6]);
    drop(state);
    for variables in [&[][..], &[], &[OFFLINE]] {
        assert_eq!(world.open(variables).config().model_type(), "llama");
    }
    assert_eq!(world.mock.state().sent["model.safetensors"], weights("w").len() + 100);
}

#[test]
fn a_copy_that_lacks_a_shard_is_no_copy() {
    let index = br#"{"weight_map": {"w": "a.safetensors", "v": "b.safetensors"}}"#;
    let files =
        [("config.json", CONFIG), ("model.safetensors.index.json", index), ("a.safetensors", &weights("w"))];
    let world = World::with(&files);
    world.refuses(NAME, &[], &["b.safetensors is missing"]);
    world.refuses(NAME, &[OFFLINE], &["not in the cache"]);
}

#[test]
fn a_damaged_download_is_refused_and_then_fetched_afresh() {
    // The example in FIPS 180-2.
    assert_eq!(etag("m.gguf", b"abc"), "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");
    for redirects in [false, true] {
        for (file, hash) in [("model.safetensors", "SHA-256"), ("tokenizer.json", "SHA-1")] {
            let world = World::new();
            world.mock.state().redirects = redirects;
            world.mock.state().garbles = Some(file);
            world.refuses(NAME, &[], &[&format!("{file} is damaged"), hash]);
            world.mock.state().garbles = None;
            world.open(&[]);
            assert_eq!(fs::read(world.blob(file)).unwrap(), world.mock.state().files[file]);
        }
    }
}

#[test]
fn zeros_left_by_a_power_cut_are_found() {
    let world = World::new();
    fs::create_dir_all(world.repository().join("blobs")).unwrap();
    fs::write(world.blob("model.safetensors").with_extension("incomplete"), [0; 1500]).unwrap();
    world.refuses(NAME, &[], &["model.safetensors is damaged"]);
    world.open(&[]);
    assert_eq!(world.downloads("model.safetensors"), [1500, 0]);
}

#[test]
fn a_small_file_that_is_wrong_in_the_cache_is_fetched_again() {
    let world = World::new();
    world.open(&[]);
    fs::write(world.blob("config.json"), br#"{"model_type": "qwen2"}"#).unwrap();
    world.refuses(NAME, &[OFFLINE], &["damaged config.json"]);
    assert_eq!(world.open(&[]).config().model_type(), "llama");
    assert_eq!(world.downloads("model.safetensors"), [0]);
}
