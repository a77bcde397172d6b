//! Gemma 4's text model. Beyond Gemma 3, its global layers have longer heads, and values are normalised too. The small
//! ones have an embedding for each layer, and their last layers share caches. One has experts beside each MLP.

mod format;

use std::f32::consts::FRAC_1_SQRT_2;

use burn::tensor::{Int, Tensor};
use portfire_nn::{
    Activation, Attention, AttentionShape, Embedding, Error, Experts, ExpertsShape, Family, Linear, Mlp,
    Model, Norm, Result, SharedAttention, Step, Weights,
};
use serde::Deserialize;

/// Gemma 4, less its vision and audio towers.
pub const GEMMA4: Family = Family::decoder(format::FORMAT, load);

#[derive(Deserialize)]
struct Config {
    vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: usize,
    global_key_value_heads: usize,
    local_head_dim: usize,
    /// Of the global layers.
    head_dim: usize,
    /// GGUF does not say.
    attention_k_eq_v: Option<bool>,
    num_kv_shared_layers: usize,
    use_double_wide_mlp: bool,
    hidden_size_per_layer_input: usize,
    enable_moe_block: bool,
    hidden_activation: Activation,
    rms_norm_eps: f32,
    final_logit_softcapping: Option<f32>,
    tie_word_embeddings: bool,
}

#[derive(Deserialize)]
struct ExpertsConfig {
    num_experts: usize,
    top_k_experts: usize,
    moe_intermediate_size: usize,
}

struct Gemma {
    embedding: Embedding,
    per_layer: Option<PerLayerEmbedding>,
    blocks: Vec<Block>,
    norm: Norm,
    head: Linear,
    config: Config,
}

struct PerLayerEmbedding {
    table: Embedding,
    projection: Linear,
    norm: Norm,
}

struct Block {
    is_local: bool,
    before_attention: Norm,
    attention: Attends,
    after_attention: Norm,
    before_mlp: Norm,
    mlp: Mlp,
    sparse: Option<Sparse>,
    after_mlp: Norm,
    /// The gate, the projection and the norm that take in the layer's own embedding.
    per_layer: Option<(Linear, Linear, Norm)>,
    scale: f32,
}

enum Attends {
    Own(Attention),
    /// With the last layer of its kind that has a cache.
    Shared(SharedAttention),
}

struct Sparse {
    after_dense: Norm,
    before: Norm,
    experts: Experts,
    after: Norm,
}

impl Model for Gemma {
    fn forward(&self, tokens: Tensor<1, Int>, step: &Step) -> Tensor<2> {
        let (config, mut x) = (&self.config, step.embed(&self.embedding, tokens.clone()));
        let ([rows, width], own) = (x.dims(), config.hidden_size_per_layer_input);
        let inputs = self.per_layer.as_ref().map(|PerLayerEmbedding { table, projection, norm }| {
            let projected = projection.forward(x.clone()) / (width as f32).sqrt();
            let [projected, looked_up] =
                [projected, table.forward(tokens)].map(|all| all.reshape([-1, own as i32]));
            norm.forward_plus(projected, looked_up).reshape([rows as i32, -1]) * FRAC_1_SQRT_2
        });
        let mut projections = [None, None];
        for (layer, block) in self.blocks.iter().enumerate() {
            let (last, norm) = (&mut projections[usize::from(block.is_local)], &block.before_attention);
            let attended = match &block.attention {
                Attends::Own(attention) => {
                    let projected = last.insert(attention.project(x.clone(), norm)).clone();
                    attention.output().forward(attention.attend(projected, step))
                }
                Attends::Shared(attention) => {
                    attention.forward(x.clone(), norm, last.clone().expect("its source has run"), step)
                }
            };
            x = block.after_attention.forward_plus(attended, x);
            let mut fed = block.mlp.forward(x.clone(), &block.before_mlp);
            if let Some(Sparse { after_dense, before, experts, after }) = &block.sparse {
                fed = after.forward_plus(experts.forward(x.clone(), before, step), after_dense.forward(fed));
            }
            x = block.after_mlp.forward_plus(fed, x);
            if let (Some((gate, projection, norm)), Some(inputs)) = (&block.per_layer, &inputs) {
                let gated = vec![gate.forward(x.clone()), inputs.clone().narrow(1, layer * own, own)];
                x = norm.forward_plus(
                    projection.forward_gated(Tensor::cat(gated, 1), config.hidden_activation),
                    x,
                );
            }
            x = x * block.scale;
        }
        let logits = self.head.forward_normed(step.sampled_rows(x), &self.norm);
        match config.final_logit_softcapping {
            Some(cap) => (logits / cap).tanh() * cap,
            None => logits,
        }
    }

    fn vocabulary(&self) -> usize {
        self.config.vocab_size
    }

    /// Each layer's own embedding needs a token.
    fn embedding_width(&self) -> Option<usize> {
        self.per_layer.is_none().then(|| self.embedding.width())
    }
}

fn load(weights: &Weights) -> Result<Box<dyn Model>> {
    let config: Config = weights.config()?;
    if let Some(cap) = config.final_logit_softcapping.filter(|&cap| cap <= 0.0) {
        return Err(Error::new(format!("`final_logit_softcapping` must be positive, not {cap}")));
    }
    let (width, vocabulary, own) =
        (config.hidden_size, config.vocab_size, config.hidden_size_per_layer_input);
    let (model, all) = (weights.at("model"), own.saturating_mul(config.num_hidden_layers));
    let per_layer = || {
        // Every layer reads them, so the residual stream must stay on their device.
        weights.device();
        Ok(PerLayerEmbedding {
            table: Embedding::load(&model.at("embed_tokens_per_layer"), vocabulary, all)?
                .scaled((own as f32).sqrt()),
            projection: Linear::load(&model.at("per_layer_model_projection"), width, all)?,
            norm: Norm::rms(&model.at("per_layer_projection_norm"), own, config.rms_norm_eps)?,
        })
    };
    let embedding = Embedding::load(&model.at("embed_tokens"), vocabulary, width)?;
    let (per_layer, mut blocks) = ((own > 0).then(per_layer).transpose()?, Vec::new());
    for layer in 0..config.num_hidden_layers {
        blocks.push(block(&model.at(format_args!("layers.{layer}")), &config, &blocks)?);
    }
    let norm = Norm::rms(&model.at("norm"), width, config.rms_norm_eps)?;
    let head = if config.tie_word_embeddings {
        embedding.tied_head()
    } else {
        Linear::load(&weights.at("lm_head"), width, vocabulary)?
    };
    let embedding = embedding.scaled((width as f32).sqrt());
    Ok(Box::new(Gemma { embedding, per_layer, blocks, norm, head, config }))
}

fn block(weights: &Weights, config: &Config, earlier: &[Block]) -> Result<Block> {
    let (layer, width, own) = (earlier.len(), config.hidden_size, config.hidden_size_per_layer_input);
    let norm = |name| Norm::rms(&weights.at(name), width, config.rms_norm_eps);
    let (is_local, self_attn) = (weights.window(layer)?.is_some(), weights.at("self_attn"));
    let shares = config.num_hidden_layers - layer <= config.num_kv_shared_layers;
    let attention = if shares {
        let source = earlier.iter().rev().find_map(|block| match &block.attention {
            Attends::Own(attention) if block.is_local == is_local => Some(attention),
            _ => None,
        });
        let lacks = || Error::new(format!("`num_kv_shared_layers` leaves layer {layer} no cache to share"));
        ["k_proj.weight", "v_proj.weight", "k_norm.weight"].iter().for_each(|name| self_attn.ignore(name));
        Attends::Shared(SharedAttention::load(&self_attn, width, source.ok_or_else(lacks)?)?)
    } else {
        Attends::Own(attention(&self_attn, config, layer)?)
    };
    let sparse = || {
        let ExpertsConfig { num_experts: count, top_k_experts: active, moe_intermediate_size } =
            weights.config()?;
        let (shape, router) = (
            ExpertsShape::new(count, active, moe_intermediate_size, config.hidden_activation),
            weights.at("router"),
        );
        let scales =
            router.values("scale", &[width])?.iter().map(|scale| scale / (width as f32).sqrt()).collect();
        let experts = Experts::new(
            Linear::load_unquantized(&router.at("proj"), width, count)?,
            &weights.at("experts"),
            shape,
        )?
        .with_router_norm(Norm::rms_of(&router, scales, config.rms_norm_eps)?)
        .with_factors(&router, "per_expert_scale")?;
        let [after_dense, before, after] =
            ["post_feedforward_layernorm_1", "pre_feedforward_layernorm_2", "post_feedforward_layernorm_2"]
                .map(norm);
        Ok(Sparse { after_dense: after_dense?, before: before?, experts, after: after? })
    };
    let per_layer = || {
        let gate = Linear::load(&weights.at("per_layer_input_gate"), width, own)?;
        Ok((
            gate,
            Linear::load(&weights.at("per_layer_projection"), own, width)?,
            norm("post_per_layer_input_norm")?,
        ))
    };
    let inner =
        config.intermediate_size.saturating_mul(if shares && config.use_double_wide_mlp { 2 } else { 1 });
    Ok(Block {
        is_local,
        before_attention: norm("input_layernorm")?,
        attention,
        after_attention: norm("post_attention_layernorm")?,
        before_mlp: norm("pre_feedforward_layernorm")?,
        mlp: Mlp::load(&weights.at("mlp"), width, inner, config.hidden_activation)?,
        sparse: config.enable_moe_block.then(sparse).transpose()?,
        after_mlp: norm("post_feedforward_layernorm")?,
        per_layer: (own > 0).then(per_layer).transpose()?,
        scale: weights.values("layer_scalar", &[1])?[0],
    })
}

fn attention(weights: &Weights, config: &Config, layer: usize) -> Result<Attention> {
    let (width, window) = (config.hidden_size, weights.window(layer)?);
    let (heads, head_dim) = match window {
        Some(_) => (config.num_key_value_heads, config.local_head_dim),
        None => (config.global_key_value_heads, config.head_dim),
    };
    let mut shape = AttentionShape::new(config.num_attention_heads, heads, head_dim);
    (shape.rotary, shape.window) = (weights.rotary(head_dim, layer)?, window);
    (shape.scale, shape.value_norm) = (1.0, Some(config.rms_norm_eps));
    let keys_are_values = config.attention_k_eq_v.unwrap_or(!weights.contains("v_proj.weight"));
    let values = if keys_are_values && window.is_none() { "k_proj" } else { "v_proj" };
    let (queries, keys) = shape.widths();
    let joined = Linear::stack(weights, width, &[("q_proj", queries), ("k_proj", keys), (values, keys)])?;
    let [query, key] =
        ["q_norm", "k_norm"].map(|name| Norm::rms(&weights.at(name), head_dim, config.rms_norm_eps));
    Attention::new(weights, joined, Linear::load(&weights.at("o_proj"), queries, width)?, shape)?
        .with_head_norms(query?, key?)
}
