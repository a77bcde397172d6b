//! One measurement.

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::{Map, Value};

/// The one other engine that can be timed.
pub(crate) const PEER: &str = "llama.cpp";

#[derive(Clone, Copy, Debug, Default, Hash, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Test {
    #[default]
    Prefill,
    /// A window of speech, through the encoder.
    Encode,
    Decode,
}

/// One test of one model, by one engine on one device.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(remote = "Self", expecting = "a result")]
pub struct Row {
    /// `portfire` or `llama.cpp`.
    pub engine: String,
    /// The engine's.
    #[serde(default)]
    pub version: String,
    /// Such as `cpu` or `cuda:0`.
    pub device: String,
    /// The device's name.
    #[serde(default)]
    pub card: String,
    #[serde(default)]
    pub runtime: String,
    /// A simulated or software device, whose speed is left out of the table, the plot and the JSON.
    #[serde(default)]
    pub simulated: bool,
    pub model: String,
    /// `fused`, `plain` or `mixed`.
    pub kernels: Option<String>,
    /// Where it is not f16.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kv_cache: Option<String>,
    pub test: Test,
    /// For each sequence.
    pub tokens: usize,
    /// The tokens that each sequence holds before the test.
    #[serde(default)]
    pub depth: usize,
    /// The number of sequences.
    #[serde(default = "one")]
    pub batch: usize,
    pub tokens_per_second: Option<f64>,
    /// For speech. In a decode row, each window is also encoded.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub audio_seconds_per_second: Option<f64>,
    /// The standard deviation of the runs' speeds, over their mean.
    pub spread: Option<f64>,
    #[serde(default)]
    pub runs: usize,
    /// Of the measured memory bandwidth, where 1 is all of it.
    pub bandwidth_share: Option<f64>,
    pub peak_memory_bytes: Option<u64>,
    /// Where experts are offloaded: the share of those needed that were on the card, and the size of the others.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub expert_hit_rate: Option<f64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub missed_bytes_per_token: Option<u64>,
    /// The largest difference of the log-probabilities from the CPU's.
    pub logit_difference: Option<f64>,
    pub agrees_with_cpu: Option<bool>,
    /// The fields of a saved row that this version does not know.
    #[serde(flatten)]
    pub extra: Map<String, Value>,
}

fn one() -> usize {
    1
}

/// The derived form, less a simulated device's timings.
impl Serialize for Row {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if !self.simulated {
            return Self::serialize(self, serializer);
        }
        let untimed = Self {
            tokens_per_second: None,
            audio_seconds_per_second: None,
            spread: None,
            bandwidth_share: None,
            ..self.clone()
        };
        Self::serialize(&untimed, serializer)
    }
}

impl<'de> Deserialize<'de> for Row {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::deserialize(deserializer)
    }
}

impl Row {
    /// The speed that may be published.
    pub(crate) fn speed(&self) -> Option<f64> {
        self.tokens_per_second.filter(|speed| !self.simulated && speed.is_finite() && *speed > 0.0)
    }

    /// `cuda`, of `cuda:0`.
    pub(crate) fn backend(&self) -> &str {
        self.device.split_once(':').map_or(&self.device, |(backend, _)| backend)
    }

    pub(crate) fn is_peer(&self) -> bool {
        self.engine == PEER
    }

    /// What was asked of the engine, in the order in which tests are shown.
    pub(crate) fn work(&self) -> (Test, usize, usize, usize) {
        (self.test, self.batch, self.depth, self.tokens)
    }

    /// `prefill 512` or `decode 128 at 16384 ×32`.
    pub(crate) fn work_label(&self) -> String {
        let test = match self.test {
            Test::Prefill => "prefill",
            Test::Encode => "encode",
            Test::Decode => "decode",
        };
        let depth = if self.depth > 0 { format!(" at {}", self.depth) } else { String::new() };
        let batch = if self.batch > 1 { format!(" ×{}", self.batch) } else { String::new() };
        format!("{test} {}{depth}{batch}", self.tokens)
    }

    /// This speed over llama.cpp's for the same model, cache, card and test: on the same device if it ran
    /// there, and otherwise on its fastest backend.
    pub(crate) fn ratio(&self, rows: &[Self]) -> Option<f64> {
        let speed = self.speed().filter(|_| !self.is_peer())?;
        let (_, theirs) = rows
            .iter()
            .filter(|row| row.work() == self.work() && row.is_peer() && row.model == self.model)
            .filter(|row| row.kv_cache == self.kv_cache)
            .filter(|row| row.card == self.card && (!self.card.is_empty() || row.device == self.device))
            .filter_map(|row| Some((row.device == self.device, row.speed()?)))
            .max_by(|a, b| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1)))?;
        Some(speed / theirs)
    }
}

/// Models and cards in the order in which they first appear, with each test's rows side by side.
pub(crate) fn in_order(rows: &[Row]) -> Vec<&Row> {
    let mut ordered: Vec<_> = rows.iter().collect();
    ordered.sort_by_cached_key(|&row| {
        let model = rows.iter().position(|first| first.model == row.model);
        let card = rows.iter().position(|first| first.card == row.card);
        (model, card, row.work(), &row.device, row.is_peer())
    });
    ordered
}
