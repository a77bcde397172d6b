//! What the host does with a sequence's logits, where it needs them at all.

use std::collections::HashMap;

use crate::{Sampling, log_sum_exp, most_likely};

/// Changes the logits before each draw. An error ends the sequence.
pub trait Steer: Send {
    fn adjust(&mut self, logits: &mut [f32]) -> Result<(), String>;
    fn accept(&mut self, token: u32) -> Result<(), String>;
}

#[derive(Default)]
pub struct Watch {
    /// How many of the most likely tokens to report beside the drawn one.
    pub logprobs: Option<usize>,
    pub steers: Vec<Box<dyn Steer>>,
}

/// A token. Log-probabilities are the model's own, before any steering, and are there only if watched for.
#[derive(Clone, Debug, Default)]
pub struct Drawn {
    pub token: u32,
    pub logprob: Option<f32>,
    pub most_likely: Vec<(u32, f32)>,
}

impl Watch {
    pub fn needs_logits(&self) -> bool {
        self.logprobs.is_some() || !self.steers.is_empty()
    }

    /// `token` is what `sampling` drew at `position` from the unchanged `logits`.
    pub fn draw(
        &mut self,
        logits: &[f32],
        mut token: u32,
        sampling: Sampling,
        position: usize,
    ) -> Result<Drawn, String> {
        if !self.steers.is_empty() {
            let mut steered = logits.to_vec();
            self.steers.iter_mut().try_for_each(|steer| steer.adjust(&mut steered))?;
            token = sampling.draw(&steered, position).ok_or("no token is allowed to come next")?;
            self.steers.iter_mut().try_for_each(|steer| steer.accept(token))?;
        }
        Ok(Drawn {
            token,
            logprob: self.logprobs.map(|_| logits[token as usize] - log_sum_exp(logits)),
            most_likely: self.logprobs.map_or(Vec::new(), |count| most_likely(logits, count)),
        })
    }
}

/// Rules out each token whose bit in `mask` is clear.
pub fn keep_only(mask: &[u32], logits: &mut [f32]) {
    for (word, logits) in mask.iter().zip(logits.chunks_mut(32)) {
        for (bit, logit) in logits.iter_mut().enumerate() {
            *logit = if word >> bit & 1 == 1 { *logit } else { f32::NEG_INFINITY };
        }
    }
}

/// OpenAI's penalties on the reply's own tokens, and its bias.
#[derive(Clone, Default)]
pub struct Penalties {
    pub presence: f32,
    pub frequency: f32,
    /// Each token must be in the vocabulary.
    pub bias: Vec<(u32, f32)>,
    counts: HashMap<u32, f32>,
}

impl Penalties {
    pub fn is_empty(&self) -> bool {
        self.presence == 0.0 && self.frequency == 0.0 && self.bias.is_empty()
    }
}

impl Steer for Penalties {
    fn adjust(&mut self, logits: &mut [f32]) -> Result<(), String> {
        self.bias.iter().for_each(|&(token, bias)| logits[token as usize] += bias);
        for (&token, count) in &self.counts {
            logits[token as usize] -= self.presence + self.frequency * count;
        }
        Ok(())
    }

    fn accept(&mut self, token: u32) -> Result<(), String> {
        *self.counts.entry(token).or_default() += 1.0;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn penalties_change_the_draw_and_not_the_log_probabilities() {
        let penalties =
            Penalties { presence: 0.5, frequency: 0.4, bias: vec![(2, 0.8)], ..Default::default() };
        let mut watch = Watch { logprobs: Some(1), steers: vec![Box::new(penalties)] };
        let drawn = [0; 5].map(|_| watch.draw(&[2.0, 1.0, 0.0], 0, Sampling::GREEDY, 0).unwrap());
        // Token 0 falls from 2 to 1.1 and 0.7, token 1 from 1 to 0.1, and token 2 from 0.8 to -0.1.
        assert_eq!(drawn.each_ref().map(|drawn| drawn.token), [0, 0, 1, 2, 0]);
        assert!((drawn[3].logprob.unwrap() + 2.407_606).abs() < 1e-5 && drawn[3].most_likely[0].0 == 0);
    }
}
