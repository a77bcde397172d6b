//! From prompts to a stream of updates, for either API. Dropping the stream cancels the work.

mod reader;
mod steers;

use std::sync::Arc;

use futures_util::stream::{BoxStream, StreamExt, select_all};
use portfire_sched::{Drawn, Penalties, Sampling, Scope, Steer, Watch};
use portfire_text::Wishes;
use tokio::sync::mpsc::unbounded_channel;

use crate::bodies::Room;
use crate::chat::{Constraint, Parser, Part};
use crate::error::{Error, Result, require};
use crate::limits::{MAX_CHOICES, MAX_LOGPROBS, MAX_STOP_BYTES, MAX_STOPS};
use crate::models::Named;
use crate::state::{Server, off_thread};
use crate::{Generate, Generator, Job};
use reader::Reader;
use steers::{Allowed, MinTokens, ReasoningBudget};

pub struct Prompt {
    pub tokens: Vec<u32>,
    pub parser: Parser,
    pub constraint: Option<Constraint>,
}

#[derive(Default)]
pub struct Options {
    /// Replies to each prompt, if not one.
    pub n: Option<usize>,
    pub max_tokens: Option<usize>,
    /// No stop token or stop string ends a reply within so many.
    pub min_tokens: usize,
    pub wishes: Wishes,
    pub penalties: Penalties,
    /// If empty, all are.
    pub allowed_tokens: Vec<u32>,
    pub stop: Vec<String>,
    /// Beside the model's own.
    pub stop_tokens: Vec<u32>,
    pub ignore_eos: bool,
    pub logprobs: Option<usize>,
    /// In tokens.
    pub reasoning_budget: Option<usize>,
    pub hides_reasoning: bool,
    pub scope: Scope,
    /// Held while the prompts are made, which goes on even if the client leaves.
    pub _room: Option<Room>,
}

/// What one token added to one reply.
pub struct Update {
    pub choice: usize,
    pub parts: Vec<Part>,
    /// `None` for a stop token.
    pub drawn: Option<Drawn>,
    /// The character of the reply's raw text in which the token begins.
    pub offset: usize,
    pub end: Option<(End, Usage)>,
}

#[derive(Clone, Debug)]
pub enum End {
    Turn,
    Calls,
    StopString(String),
    Length,
}

/// In tokens. A prompt counts for the first of its replies.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub prompt: usize,
    pub cached: usize,
    pub generated: usize,
}

impl std::ops::AddAssign for Usage {
    fn add_assign(&mut self, other: Self) {
        self.prompt += other.prompt;
        self.cached += other.cached;
        self.generated += other.generated;
    }
}

pub struct Replies {
    pub choices: usize,
    pub prompt_tokens: usize,
    pub updates: BoxStream<'static, Result<Update>>,
}

impl Options {
    fn check(&self, model: &Generator, choices: usize) -> Result<()> {
        require!(
            (1..=MAX_CHOICES).contains(&choices),
            "prompts times `n` must be from 1 to {MAX_CHOICES}, not {choices}"
        );
        require!(self.max_tokens != Some(0), "`max_tokens` must be at least 1");
        require!(
            self.max_tokens.is_none_or(|most| self.min_tokens <= most),
            "`min_tokens` is more than `max_tokens`"
        );
        require!(self.stop_tokens.len() <= MAX_STOPS, "the limit is {MAX_STOPS} `stop_token_ids`");
        require!(
            self.logprobs <= Some(MAX_LOGPROBS),
            "at most {MAX_LOGPROBS} log-probabilities are given for a token"
        );
        require!(
            self.stop.len() <= MAX_STOPS && self.stop.iter().all(|stop| stop.len() <= MAX_STOP_BYTES),
            "the limit is {MAX_STOPS} stop strings of {MAX_STOP_BYTES} bytes"
        );
        if !self.stop.is_empty() || self.logprobs.is_some() {
            model.tokenizer()?;
        }
        let Penalties { presence, frequency, repetition, bias, .. } = &self.penalties;
        require!(presence.abs().max(frequency.abs()) <= 2.0, "a penalty must be from -2 to 2");
        require!(bias.iter().all(|(_, bias)| bias.abs() <= 100.0), "a `logit_bias` must be from -100 to 100");
        require!((0.01..=100.0).contains(repetition), "a repetition penalty must be from 0.01 to 100");
        let mut tokens =
            bias.iter().map(|(token, _)| token).chain(&self.stop_tokens).chain(&self.allowed_tokens);
        tokens.try_for_each(|&token| model.check_token(token))
    }

    fn stop_tokens(&self, model: &Generator, prompt: &Prompt) -> Vec<u32> {
        let goes_on = self.ignore_eos && prompt.constraint.is_none();
        let own = if goes_on { &[][..] } else { &model.defaults.stop_tokens };
        [own, &self.stop_tokens].concat()
    }

    /// In the order in which they must act.
    fn steers(&self, model: &Generator, prompt: &Prompt, max_tokens: usize) -> Result<Vec<Box<dyn Steer>>> {
        let mut steers: Vec<Box<dyn Steer>> = Vec::new();
        if !self.penalties.is_empty() {
            steers.push(Box::new(self.penalties.after(&prompt.tokens)));
        }
        if !self.allowed_tokens.is_empty() {
            steers.push(Box::new(Allowed::new(&self.allowed_tokens, model.vocabulary)));
        }
        if let Some(constraint) = &prompt.constraint {
            steers.push(Box::new(constraint.clone()));
        }
        if self.min_tokens > 0 {
            steers.push(Box::new(MinTokens {
                left: self.min_tokens,
                stop_tokens: self.stop_tokens(model, prompt),
            }));
        }
        // Agents send a budget just under `max_tokens`, which is no reason to draw every token on the host.
        if let Some(budget) = self.reasoning_budget.filter(|&budget| budget < max_tokens - 1)
            && let Some(budget) = ReasoningBudget::new(model.tokenizer()?, prompt, budget)?
        {
            steers.push(Box::new(budget));
        }
        Ok(steers)
    }
}

/// Queues the replies to the `count` prompts that `make` gives.
pub async fn start(
    server: Arc<Server>,
    model: Arc<Named<Generator>>,
    options: Options,
    count: usize,
    make: impl FnOnce(&Generator) -> Result<Vec<Prompt>> + Send + 'static,
) -> Result<Replies> {
    let n = options.n.unwrap_or(1);
    let choices = n.saturating_mul(count);
    options.check(&model.inner, choices)?;
    let sampling = options.wishes.sampling(&model.inner.defaults).map_err(Error::bad)?;
    let mut places = server.places(choices)?;
    off_thread(move || {
        let (prompts, mut streams) = (make(&model.inner)?, Vec::new());
        for choice in 0..choices {
            let (prompt, (events, received)) = (&prompts[choice / n], unbounded_channel());
            // A full context still gives one token, which needs no place in the cache.
            let room = (model.inner.context - prompt.tokens.len()).max(1);
            let max_tokens = options.max_tokens.unwrap_or(room).min(room);
            let job = Generate {
                prompt: prompt.tokens.clone(),
                max_tokens,
                stop_tokens: options.stop_tokens(&model.inner, prompt),
                sampling: Sampling { seed: sampling.seed.wrapping_add((choice % n) as u64), ..sampling },
                watch: Watch {
                    logprobs: options.logprobs,
                    steers: options.steers(&model.inner, prompt, max_tokens)?,
                },
                scope: options.scope.clone(),
                events,
                place: places.split(1).expect("there is a place for each choice"),
            };
            let reader = Reader::new(model.inner.tokenizer().ok(), &options, prompt, &job, choice);
            streams.push(reader.follow(received, &server, &model.name));
            server.send(Job::Generate(model.number, job))?;
        }
        let prompt_tokens = prompts.iter().map(|prompt| prompt.tokens.len()).sum();
        Ok(Replies { choices, prompt_tokens, updates: select_all(streams).boxed() })
    })
    .await
}

impl Replies {
    /// Each reply's updates, once all have ended.
    pub async fn gather(mut self) -> Result<Vec<Vec<Update>>> {
        let mut replies: Vec<Vec<Update>> = (0..self.choices).map(|_| Vec::new()).collect();
        while let Some(update) = self.updates.next().await.transpose()? {
            replies[update.choice].push(update);
        }
        Ok(replies)
    }
}
