//! GGUF's rotary settings, some of which are stored as tensors.

use std::num::NonZeroU32;
use std::path::Path;

use serde_json::{Value, json};

use crate::config::MAX_HEAD_DIM;
use crate::gguf::GgufKeys;
use crate::stored::Tensors;
use crate::{Error, Result};

/// llama.cpp's, whatever the family's own.
const DEFAULT_BASE: f64 = 10_000.0;

pub(super) fn settings(
    keys: &GgufKeys,
    head_dim: u32,
    tensors: &mut Tensors,
) -> Result<[(&'static str, Value); 4]> {
    let width = keys.get("rope.dimension_count")?.map(NonZeroU32::get).filter(|&width| width != head_dim);
    if !keys.was_asked_for("rope.dimension_count_swa") {
        keys.refuse_unless("rope.dimension_count_swa", &[width.unwrap_or(head_dim).into()])?;
    }
    let trained_context = match keys.get::<u32>("rope.scaling.original_context_length")? {
        None | Some(0) => keys.required("context_length")?,
        Some(length) => length,
    };
    Ok([
        ("rope_theta", json!(keys.get("rope.freq_base")?.unwrap_or(DEFAULT_BASE))),
        ("partial_rotary_factor", json!(width.map(|width| share(width.into(), head_dim.into())))),
        ("original_max_position_embeddings", json!(trained_context)),
        ("rope_scaling", scaling(keys, tensors)?),
    ])
}

/// What the cosines and sines are multiplied by, under every kind of scaling and on top of YaRN's own factor.
pub(super) fn gain(keys: &GgufKeys) -> Result<f32> {
    const KEY: &str = "rope.scaling.attn_factor";
    let gain: f32 = keys.get(KEY)?.unwrap_or(1.0);
    if gain.is_normal() && gain > 0.0 { Ok(gain) } else { Err(keys.error(KEY, "must be a positive number")) }
}

/// `part / whole`, such that its product with `whole` still gives `part` when it is rounded down.
fn share(part: f64, whole: f64) -> f64 {
    let share = part / whole;
    if share * whole < part { share.next_up() } else { share }
}

/// As llama.cpp reads it: lists of factors mean LongRoPE, a factor with no type is linear, and a factor
/// of zero is none.
fn scaling(keys: &GgufKeys, tensors: &mut Tensors) -> Result<Value> {
    let number = |key: &str| keys.get::<f64>(&format!("rope.scaling.{key}"));
    let short = take_factors(keys.path, tensors, "rope_factors_short.weight")?;
    let long = take_factors(keys.path, tensors, "rope_factors_long.weight")?;
    if short.is_some() || long.is_some() {
        keys.refuse_unless("rope.scaling.factor", &[0.0, 1.0])?;
        return Ok(json!({
            "rope_type": "longrope",
            "short_factor": short,
            "long_factor": long,
            "attention_factor": 1.0,
        }));
    }
    let is_softened = keys.was_asked_for("rope.scaling.yarn_log_multiplier");
    let softening = if is_softened { number("yarn_log_multiplier")? } else { None };
    let factor = number("factor")?.or(keys.get("rope.scale_linear")?);
    let kind = keys.get::<String>("rope.scaling.type")?;
    let kind = kind.as_deref().unwrap_or("linear");
    Ok(match (kind, factor.filter(|&factor| factor != 0.0)) {
        ("none", _) | ("linear" | "yarn", None) => Value::Null,
        // llama.cpp gives `yarn_attn_factor` and `yarn_ext_factor` no effect. The converter fills them from
        // `attn_factor` and `extrapolation_factor`, which have none in `transformers`. It may fill the first
        // from `attention_factor` too, which has, but the file does not say which it was.
        ("yarn", factor) => json!({
            "rope_type": kind,
            "factor": factor,
            "beta_fast": number("yarn_beta_fast")?,
            "beta_slow": number("yarn_beta_slow")?,
            "mscale": softening.and(Some(1.0)),
            "mscale_all_dim": softening,
            "truncate": keys.get::<bool>("rope.scaling.yarn_truncate")?,
        }),
        (_, factor) => json!({ "rope_type": kind, "factor": factor }),
    })
}

/// Takes out a tensor that holds a number for each rotated pair. Ones stand in until it is downloaded.
pub(super) fn take_factors(path: &Path, tensors: &mut Tensors, name: &str) -> Result<Option<Vec<f32>>> {
    let Some(stored) = tensors.remove(name) else { return Ok(None) };
    let len = stored.info.shape.iter().product();
    if len > MAX_HEAD_DIM {
        return Err(Error::damaged(
            path,
            format!("{name}, {:?}, is larger than any head", stored.info.shape),
        ));
    }
    Ok(Some(if stored.is_local() { stored.load()?.to_f32() } else { vec![1.0; len] }))
}
