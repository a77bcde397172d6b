//! From prompts to a stream of updates, for either API. Dropping the stream cancels the work.

use std::sync::Arc;
use std::time::Instant;

use async_stream::try_stream;
use futures_util::stream::{BoxStream, StreamExt, select_all};
use portfire_sched::{Drawn, Penalties, Sampling, Steer, Watch};
use portfire_text::{Stops, TextStream, Wishes};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use crate::chat::{Constraint, Parser, Part};
use crate::error::{Error, Result, require};
use crate::limits::{MAX_CHOICES, MAX_LOGPROBS, MAX_STOP_BYTES, MAX_STOPS};
use crate::models::Named;
use crate::state::{Server, off_thread};
use crate::{Failure, Generate, Generated, Generator, Job};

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
    pub wishes: Wishes,
    pub penalties: Penalties,
    pub stop: Vec<String>,
    pub ignore_eos: bool,
    pub logprobs: Option<usize>,
}

/// What one token added to one reply.
pub struct Update {
    pub choice: usize,
    pub parts: Vec<Part>,
    /// `None` for a stop token.
    pub drawn: Option<Drawn>,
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
        let Penalties { presence, frequency, bias, .. } = &self.penalties;
        require!(presence.abs().max(frequency.abs()) <= 2.0, "a penalty must be from -2 to 2");
        require!(bias.iter().all(|(_, bias)| bias.abs() <= 100.0), "a `logit_bias` must be from -100 to 100");
        bias.iter().try_for_each(|&(token, _)| model.check_token(token))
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
            let goes_on = options.ignore_eos && prompt.constraint.is_none();
            let job = Generate {
                prompt: prompt.tokens.clone(),
                max_tokens: options.max_tokens.unwrap_or(room).min(room),
                stop_tokens: if goes_on { Vec::new() } else { model.inner.defaults.stop_tokens.clone() },
                sampling: Sampling { seed: sampling.seed.wrapping_add((choice % n) as u64), ..sampling },
                watch: watch(&options, prompt),
                scope: portfire_sched::Scope::default(),
                events,
                place: places.split(1).expect("there is a place for each choice"),
            };
            let mut text = model.inner.tokenizer().ok().map(|tokenizer| {
                TextStream::new(tokenizer.clone(), &prompt.tokens, &options.stop)
                    .showing(prompt.parser.markup())
            });
            let reader = Reader {
                choice,
                stops: text.as_mut().map(TextStream::take_plain_stops).unwrap_or_default(),
                text,
                parser: prompt.parser.clone(),
                stop_tokens: job.stop_tokens.clone(),
                max_tokens: job.max_tokens,
                usage: Usage { prompt: prompt.tokens.len(), ..Usage::default() },
                counts_prompt: choice % n == 0,
            };
            streams.push(reader.follow(received, &server, &model.name));
            server.send(Job::Generate(model.number, job))?;
        }
        let prompt_tokens = prompts.iter().map(|prompt| prompt.tokens.len()).sum();
        Ok(Replies { choices, prompt_tokens, updates: select_all(streams).boxed() })
    })
    .await
}

fn watch(options: &Options, prompt: &Prompt) -> Watch {
    let mut steers: Vec<Box<dyn Steer>> = Vec::new();
    if !options.penalties.is_empty() {
        steers.push(Box::new(options.penalties.clone()));
    }
    if let Some(constraint) = &prompt.constraint {
        steers.push(Box::new(constraint.copy()));
    }
    Watch { logprobs: options.logprobs, steers }
}

/// Turns one reply's tokens into updates.
struct Reader {
    choice: usize,
    text: Option<TextStream>,
    parser: Parser,
    /// Sought only in the answer, since they would cut reasoning and calls short.
    stops: Stops,
    stop_tokens: Vec<u32>,
    max_tokens: usize,
    usage: Usage,
    counts_prompt: bool,
}

impl Reader {
    fn follow(
        mut self,
        mut events: UnboundedReceiver<std::result::Result<Generated, Failure>>,
        server: &Server,
        model: &str,
    ) -> BoxStream<'static, Result<Update>> {
        let [prefilled, cached, generated] = ["prefilled", "cached", "generated"]
            .map(|kind| server.metrics.tokens.with_label_values(&[model, kind]));
        let (first_token, queued) = (server.metrics.first_token.with_label_values(&[model]), Instant::now());
        Box::pin(try_stream! {
            loop {
                let Generated { drawn, reused } = events.recv().await.ok_or_else(Error::stopping)??;
                if self.usage.generated == 0 {
                    first_token.observe(queued.elapsed().as_secs_f64());
                    prefilled.inc_by((self.usage.prompt - reused) as u64);
                    cached.inc_by(reused as u64);
                    self.usage.cached = reused;
                }
                generated.inc();
                let update = self.read(drawn)?;
                if update.end.is_some() {
                    drop(events);
                    yield update;
                    break;
                }
                yield update;
            }
        })
    }

    fn read(&mut self, drawn: Drawn) -> Result<Update> {
        self.usage.generated += 1;
        let drawn = Some(drawn).filter(|drawn| !self.stop_tokens.contains(&drawn.token));
        let (mut new, mut end) = (String::new(), drawn.is_none().then_some(End::Turn));
        if let (Some(text), Some(drawn)) = (&mut self.text, &drawn) {
            new = text.push(drawn.token).map_err(Error::internal)?;
            end = text.stopped_by().map(|stop| End::StopString(stop.into()));
        }
        let end = end.or((self.usage.generated == self.max_tokens).then_some(End::Length));
        if let (Some(text), Some(_)) = (&mut self.text, &end) {
            new += &text.finish().map_err(Error::internal)?;
        }
        let mut parts = self.parser.push(&new);
        if let Some(end) = &end {
            parts.extend(self.parser.finish(matches!(end, End::Turn)));
        }
        let parts = self.cut_at_stop(parts, end.is_some());
        let end = self.stops.met().map(|stop| End::StopString(stop.into())).or(end).map(|end| {
            let has_calls = parts.iter().any(|part| matches!(part, Part::Call(_)));
            let usage =
                if self.counts_prompt { self.usage } else { Usage { prompt: 0, cached: 0, ..self.usage } };
            (if has_calls && !matches!(end, End::Length) { End::Calls } else { end }, usage)
        });
        Ok(Update { choice: self.choice, parts, drawn, end })
    }

    /// Reasoning comes before the answer, and calls after it.
    fn cut_at_stop(&mut self, mut parts: Vec<Part>, is_last: bool) -> Vec<Part> {
        let mut answer = String::new();
        parts.retain(|part| {
            let Part::Text(text) = part else { return true };
            answer += &self.stops.push(text);
            false
        });
        if is_last {
            answer += &self.stops.finish();
        }
        if !answer.is_empty() {
            parts
                .insert(parts.partition_point(|part| matches!(part, Part::Reasoning(_))), Part::Text(answer));
        }
        parts
    }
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
