//! Turns one reply's tokens into updates.

use std::time::Instant;

use async_stream::try_stream;
use futures_util::stream::BoxStream;
use portfire_sched::Drawn;
use portfire_text::{Piece, Stops, TextStream, Tokenizer};
use tokio::sync::mpsc::UnboundedReceiver;

use super::{End, Options, Prompt, Update, Usage};
use crate::chat::{Parser, Part};
use crate::error::{Error, Result};
use crate::state::Server;
use crate::{Failure, Generate, Generated};

pub struct Reader {
    choice: usize,
    text: Option<(Tokenizer, TextStream)>,
    /// Characters that `text` has given.
    length: usize,
    parser: Parser,
    /// Sought only in the answer, since they would cut reasoning and calls short.
    stops: Stops,
    stop_tokens: Vec<u32>,
    min_tokens: usize,
    max_tokens: usize,
    hides_reasoning: bool,
    usage: Usage,
    counts_prompt: bool,
}

impl Reader {
    pub fn new(
        tokenizer: Option<&Tokenizer>,
        options: &Options,
        prompt: &Prompt,
        job: &Generate,
        choice: usize,
    ) -> Self {
        let mut text = tokenizer.map(|tokenizer| {
            let text = TextStream::new(tokenizer.clone(), &prompt.tokens, &options.stop);
            (tokenizer.clone(), text.showing(prompt.parser.markup()))
        });
        Self {
            choice,
            stops: text.as_mut().map(|(_, text)| text.take_plain_stops()).unwrap_or_default(),
            text,
            length: 0,
            parser: prompt.parser.clone(),
            stop_tokens: job.stop_tokens.clone(),
            min_tokens: options.min_tokens,
            max_tokens: job.max_tokens,
            hides_reasoning: options.hides_reasoning,
            usage: Usage { prompt: prompt.tokens.len(), ..Usage::default() },
            counts_prompt: choice.is_multiple_of(options.n.unwrap_or(1)),
        }
    }

    pub fn follow(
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
        let (mut new, mut end, mut offset) =
            (String::new(), drawn.is_none().then_some(End::Turn), self.length);
        if let (Some((tokenizer, text)), Some(drawn)) = (&mut self.text, &drawn) {
            new = text.push(drawn.token).map_err(Error::internal)?;
            end = text.stopped_by().map(|stop| End::StopString(stop.into()));
            offset += usize::from(breaks_off_character(tokenizer, drawn.token, &new));
            self.length += new.chars().count();
        }
        let end = end.or((self.usage.generated == self.max_tokens).then_some(End::Length));
        if let (Some((_, text)), Some(_)) = (&mut self.text, &end) {
            new += &text.finish().map_err(Error::internal)?;
        }
        let mut parts = self.parser.push(&new);
        if let Some(end) = &end {
            parts.extend(self.parser.finish(matches!(end, End::Turn)));
        }
        parts.retain(|part| !(self.hides_reasoning && matches!(part, Part::Reasoning(_))));
        if self.usage.generated > self.min_tokens {
            self.cut_at_stop(&mut parts, end.is_some());
        }
        let end = self.stops.met().map(|stop| End::StopString(stop.into())).or(end).map(|end| {
            let has_calls = parts.iter().any(|part| matches!(part, Part::Call(_)));
            let usage =
                if self.counts_prompt { self.usage } else { Usage { prompt: 0, cached: 0, ..self.usage } };
            (if has_calls && !matches!(end, End::Length) { End::Calls } else { end }, usage)
        });
        Ok(Update { choice: self.choice, parts, drawn, offset, end })
    }

    /// Reasoning comes before the answer, and calls after it.
    fn cut_at_stop(&mut self, parts: &mut Vec<Part>, is_last: bool) {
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
    }
}

/// Whether the text that `token` released begins with a U+FFFD that stands for earlier tokens' half a character.
fn breaks_off_character(tokenizer: &Tokenizer, token: u32, released: &str) -> bool {
    if !released.starts_with(char::REPLACEMENT_CHARACTER) {
        return false;
    }
    let Ok(Piece::Text(bytes)) = tokenizer.piece(token, false) else { return false };
    let tail = bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
    let is_unfinished = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
    released.chars().count() > String::from_utf8_lossy(&bytes).chars().count() - usize::from(is_unfinished)
}
