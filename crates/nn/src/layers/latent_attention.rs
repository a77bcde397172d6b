//! Multi-head latent attention, as in DeepSeek.
//!
//! Every head's key and value are products of one latent, which is all that the cache keeps beside one rotary key. So
//! the keys' matrices move to the queries, and the values' to the output: the heads then share one key and one value.

use burn::tensor::{Int, Tensor};

use crate::{
    AttentionShape, Error, HeadLinear, Kv, Linear, Norm, Outputs, Result, Rotary, Step, Weights, ops,
};

/// The sizes of a [`LatentAttention`].
#[derive(Clone, Debug)]
pub struct LatentShape {
    /// Of the queries.
    pub heads: usize,
    /// The width that queries pass through, if they do.
    pub query_rank: Option<usize>,
    /// The latent's width.
    pub rank: usize,
    /// The values of a query or a key that do not turn. The others follow them, and turn in neighbouring pairs.
    pub still_dim: usize,
    /// It has a frequency for each of those pairs.
    pub rotary: Rotary,
    /// The values of one head's output.
    pub value_dim: usize,
    /// What scores are multiplied by.
    pub scale: f32,
    /// Of the two norms.
    pub epsilon: f32,
}

/// Call it once in each `forward`, on a row for every token.
pub struct LatentAttention {
    /// What the queries pass through, the latent and the rotary key; or those two, and then the queries.
    input: Linear,
    /// Of its first outputs.
    norms: Vec<Norm>,
    query: Option<Linear>,
    keys: HeadLinear,
    /// Makes the kernels' row of the outputs of `input`, the queries, and their products with `keys`.
    columns: Tensor<1, Int>,
    kv: Kv,
    values: HeadLinear,
    output: Linear,
    shape: LatentShape,
}

impl LatentAttention {
    /// Takes `kv_a_proj_with_mqa`, `kv_a_layernorm` and `o_proj`; `q_proj`, or with a rank `q_a_proj`, `q_a_layernorm`
    /// and `q_b_proj`; and `k_b_proj` of `[heads, rank, still_dim]` and `v_b_proj` of `[heads, value_dim, rank]`.
    pub fn load(weights: &Weights, width: usize, shape: LatentShape) -> Result<Self> {
        let (&LatentShape { heads, rank, still_dim, value_dim, epsilon, .. }, turning) =
            (&shape, shape.turning_dim());
        let (keys, values) = (
            HeadLinear::load(&weights.at("k_b_proj"), heads, still_dim, rank)?,
            HeadLinear::load(&weights.at("v_b_proj"), heads, rank, value_dim)?,
        );
        if turning == 0 {
            return Err(Error::new("latent attention needs a rotary key"));
        }
        // All heads' rotary parts come first.
        let [still, turned] = Outputs::parts(heads, [still_dim, turning]);
        let queries = |name| [(name, turned.clone()), (name, still.clone())];
        let mut parts = vec![("kv_a_proj_with_mqa", (rank + turning).into())];
        let mut norms = vec![Norm::rms(&weights.at("kv_a_layernorm"), rank, epsilon)?];
        let query = if let Some(own) = shape.query_rank {
            // First, where a lone token's need not be copied out.
            parts.insert(0, ("q_a_proj", own.into()));
            norms.insert(0, Norm::rms(&weights.at("q_a_layernorm"), own, epsilon)?);
            Some(Linear::gather(weights, own, &queries("q_b_proj"))?)
        } else {
            parts.extend(queries("q_proj"));
            None
        };
        let mut attention = AttentionShape::new(heads, 1, turning + rank);
        (attention.rotary, attention.scale) = (shape.rotary.clone(), shape.scale);
        Ok(Self {
            input: Linear::gather(weights, width, &parts)?,
            norms,
            query,
            keys,
            columns: weights.place_ints(shape.columns()),
            kv: Kv::new(weights, attention)?,
            values,
            output: Linear::load(&weights.at("o_proj"), heads * value_dim, width)?,
            shape,
        })
    }

    /// `x + attention(norm(x))`. The norm may be `None`.
    pub fn residual<'a>(&self, x: Tensor<2>, norm: impl Into<Option<&'a Norm>>, step: &Step) -> Tensor<2> {
        let (&LatentShape { heads, rank, .. }, turning) = (&self.shape, self.shape.turning_dim());
        let from = |at: usize, x: &Tensor<2>| x.clone().narrow(1, at, x.dims()[1] - at);
        self.input.layer_device.carry(x, |x| {
            let projected =
                Norm::forward_each(&Vec::from_iter(&self.norms), self.input.after(x.clone(), norm.into()));
            let queries = match &self.query {
                Some(up) => up.forward(ops::first_columns(projected.clone(), up.inputs)),
                None => from(rank + turning, &projected),
            };
            let absorbed = self.keys.forward(from(heads * turning, &queries));
            let joined =
                ops::pick_columns([projected, queries, absorbed], &self.columns, self.input.kernels());
            self.output.forward_plus(self.values.skipping(self.kv.attend_joined(joined, step), turning), x)
        })
    }
}

impl LatentShape {
    fn turning_dim(&self) -> usize {
        2 * self.rotary.frequencies.len()
    }

    /// A head is the first of each pair that turns, then the second of each, and then the rest. The key is the value too.
    fn columns(&self) -> Vec<i32> {
        let (&Self { heads, rank, .. }, turning) = (self, self.turning_dim());
        let head = |turned: usize, rest: usize| {
            let pairs = (turned..turned + turning).step_by(2);
            pairs.clone().chain(pairs.map(|first| first + 1)).chain(rest..rest + rank)
        };
        let queries = heads * (turning + self.still_dim);
        let turned = rank + turning + self.query_rank.unwrap_or(queries);
        let rest = turned + queries;
        let queries = (0..heads).flat_map(|own| head(turned + own * turning, rest + own * rank));
        let latent = self.query_rank.unwrap_or(0);
        let key = head(latent + rank, latent);
        queries.chain(key.clone()).chain(key).map(|column| column as i32).collect()
    }
}
