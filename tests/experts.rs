//! Mixtures of experts, against `transformers`, wherever their experts are.

use portfire::{Engine, Kernels, Misses, Options};
use serde_json::json;

use crate::agreement::{alone_batched_and_after_a_shared_prefix, assert_agrees, in_both_formats};
use crate::consistency::assert_same;
use crate::families::assert_fused;
use crate::on_every_device;
use crate::support::{On, data, exactly, expected, on_cpu, run, with_setting};

/// Three layers of 12 experts, and a dense one among them.
const QWEN: &str = "tiny-qwen3-moe";

fn mixtral_and_qwen(on: On) {
    for name in ["tiny-mixtral", QWEN] {
        let engine = assert_agrees(name, None, &on.options(), 0.04);
        assert_eq!((engine.kernels(), engine.has_hardware_graph()), ("fused", on.has_graphs()), "{name}");
    }
}

fn offloaded(on: On, share: f64, misses: Misses) -> Options {
    let mut options = on.options();
    (options.expert_share, options.misses) = (Some(share), misses);
    options
}

/// With 0.7 there is room to bring the next layer's experts ahead; with 0, only for one token's.
fn with_room_for_most_half_or_the_fewest(on: On) {
    let case = expected(QWEN).cases.remove(0);
    let resident = on.load(QWEN).generate(&case.prompt_tokens, &exactly(8)).unwrap();
    assert_eq!((&resident.tokens, resident.stats.expert_hit_rate), (&case.tokens, None));
    let mut rates = Vec::new();
    for (share, misses) in [
        (0.7, Misses::Copy),
        (0.5, Misses::Copy),
        (0.0, Misses::Copy),
        (0.5, Misses::Cpu),
        (0.5, Misses::Auto),
    ] {
        let engine = Engine::load(&data(QWEN), &offloaded(on, share, misses)).unwrap();
        let reply = engine.generate(&case.prompt_tokens, &exactly(8)).unwrap();
        assert_same(&reply, &resident, 0.01);
        assert_eq!(engine.has_hardware_graph(), matches!(on, On::Amd(_) | On::Cuda), "{misses:?}");
        if misses == Misses::Copy {
            rates.extend(reply.stats.expert_hit_rate);
        }
    }
    assert!(matches!(on, On::Cpu) || (rates[0] > 0.0 && rates[0] < 1.0 && rates[2] == 0.0), "{rates:?}");
}

fn offloaded_in_a_batch(on: On) {
    let cases = expected(QWEN).cases;
    let cases = [&cases[1], &cases[0], &cases[1]];
    for misses in [Misses::Copy, Misses::Cpu] {
        let mut options = offloaded(on, 0.2, misses);
        (options.sequences, options.step_tokens) = (3, 60);
        let engine = Engine::load(&data(QWEN), &options).unwrap();
        let replies = engine.generate_all(&cases.map(|case| &case.prompt_tokens), &exactly(8)).unwrap();
        assert!(replies.iter().map(|reply| &reply.tokens).eq(cases.map(|case| &case.tokens)), "{misses:?}");
    }
}

/// The CPU's outputs are added last, after the shared expert's.
#[test]
fn shared_experts_run_while_the_cpu_takes_misses() {
    On::Amd("gfx1100").test(|on| {
        for name in ["tiny-qwen3-next", "tiny-deepseek"] {
            let case = expected(name).cases.remove(0);
            let reply = |engine: Engine| engine.generate(&case.prompt_tokens, &exactly(4)).unwrap();
            let got = reply(Engine::load(&data(name), &offloaded(on, 0.3, Misses::Cpu)).unwrap());
            assert!(got.tokens == case.tokens[..4] && got.stats.expert_hit_rate.unwrap() < 0.9, "{name}");
            assert_same(&got, &reply(on.load(name)), 0.01);
        }
    });
}

/// A simulated link is slow, so the CPU is sure to get a share of the misses.
#[test]
fn a_seed_fixes_a_reply_whatever_the_store_holds() {
    On::Amd("gfx1201").test(|on| {
        let (prompt, mut seeded) = (&expected(QWEN).cases[1].prompt_tokens[..1], exactly(6));
        seeded.seed = Some(1);
        let [shared, copied] = [Misses::Auto, Misses::Copy]
            .map(|misses| Engine::load(&data(QWEN), &offloaded(on, 0.3, misses)).unwrap());
        let logprobs = |engine: &Engine, settings| engine.generate(prompt, settings).unwrap().logprobs;
        let (want, unseeded) = (logprobs(&copied, &seeded), exactly(6));
        assert_ne!(logprobs(&shared, &unseeded), want);
        assert_eq!(logprobs(&shared, &seeded), want);
    });
}

fn gpt_oss(on: On) {
    alone_batched_and_after_a_shared_prefix(on, "tiny-gpt-oss-bf16");
    // Products with MXFP4 round their inputs to 8 bits, as with any quantised type. The plain kernels do not.
    for name in ["tiny-gpt-oss", "tiny-gpt-oss-gguf"] {
        assert_agrees(name, None, &on.options(), 0.1);
    }
}

fn latent_attention(on: On) {
    in_both_formats(on, "tiny-glm");
    assert_fused(on, "tiny-deepseek");
}

on_every_device!(
    gpt_oss,
    latent_attention,
    mixtral_and_qwen,
    with_room_for_most_half_or_the_fewest,
    offloaded_in_a_batch
);

#[test]
fn granite() {
    assert_agrees("granite", None, &On::Cpu.options(), 0.1);
}

#[test]
fn from_gguf_and_as_plain_kernels() {
    let mut plain = On::Cpu.options();
    plain.kernels = Kernels::Plain;
    assert_agrees(QWEN, None, &plain, 0.002);
    for name in ["tiny-gpt-oss", "tiny-gpt-oss-bf16", "tiny-gpt-oss-gguf"] {
        assert_agrees(name, None, &plain, 0.002);
    }
    for name in ["tiny-mixtral", "tiny-qwen3-sparse", "tiny-granite-moe", "tiny-deepseek", "tiny-glm"] {
        assert_agrees(name, None, &plain, 0.002);
        assert_agrees(name, None, &On::Cpu.options(), 0.04);
        assert_agrees(&format!("{name}-gguf"), None, &On::Cpu.options(), 0.04);
    }
}

/// The size that is refused is that of one layer's experts.
#[test]
fn memory_that_cannot_be_pinned() {
    let case = expected(QWEN).cases.remove(1);
    let ids: Vec<_> = case.prompt_tokens.iter().map(u32::to_string).collect();
    for misses in ["copy", "auto"] {
        let flags = format!("--json --temperature 0 --max-tokens 8 --expert-share 0.5 --misses {misses}");
        let mut command =
            On::Amd("gfx1201").portfire(&format!("generate {flags} --token-ids {} -m", ids.join(",")));
        let ran = run(command.arg(data(QWEN)).env("HIP_DOUBLE_REFUSED_PIN", "1728KiB"), "");
        assert_eq!(ran.json()["tokens"], json!(case.tokens));
        ran.says(&["room for 50% of their", "hip:0 cannot pin host memory", "the model's file"]);
    }
}

#[test]
fn a_context_that_is_short_by_default_is_not_blamed_on_the_card() {
    let model = with_setting(QWEN, "config.json", "max_position_embeddings", json!(32768));
    let mut command =
        On::Amd("gfx1201").portfire("generate --max-tokens 1 --expert-share 0.5 --token-ids 1 -m");
    let ran = run(command.arg(model.path()), "");
    ran.ok();
    ran.says(&["the context is 8192 tokens, not 32768, since some weights are in host memory"]);
}

#[test]
fn impossible_settings() {
    let generate =
        |model: &str, flags: &str| run(&mut on_cpu(&format!("generate --token-ids 1 {flags}"), model), "");
    generate(QWEN, "--expert-share 1.5").fails(&["from 0 to 1"]);
    for (name, key, value, complaint) in [
        (QWEN, "num_experts_per_tok", 13, "13 of 12 experts"),
        (QWEN, "num_experts_per_tok", 0, "0 of 12 experts"),
        (QWEN, "num_experts", 5000, "the limit is 1024"),
        (QWEN, "num_experts", 13, "mlp.gate.weight"),
        ("tiny-glm", "n_group", 4, "among groups"),
        ("tiny-glm", "num_attention_heads", 0, "kv_b_proj"),
        ("tiny-glm", "kv_lora_rank", 64, "k_b_proj"),
        ("tiny-deepseek", "qk_rope_head_dim", 7, "must be even"),
        ("tiny-gpt-oss", "swiglu_limit", 9, "swiglu_limit"),
    ] {
        let model = with_setting(name, "config.json", key, json!(value));
        generate(model.path().to_str().unwrap(), "").fails(&[complaint]);
    }
}
