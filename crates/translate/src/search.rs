//! One source's way to its texts, a token at a time.

use std::rc::Rc;

use portfire_core::Shortlist;
use portfire_sched::{PAGE, SamplingParams, Source, Span, Token};

use crate::pages::{Page, Pool};
use crate::rules::{Verdict, log_sum};
use crate::{EarlyStopping, Error, Rules};

/// How each token is chosen.
#[derive(Clone, Copy, Debug)]
pub enum Choice {
    /// More than one.
    Beams(usize, EarlyStopping),
    /// Greedy too.
    Sample(SamplingParams),
}

/// What all the sources of a call have in common.
#[derive(Clone, Debug)]
pub struct Decoding {
    /// What each text goes on from: at least the decoder's first token, and fewer than the rules' `max_length`.
    pub prompt: Vec<u32>,
    pub rules: Rules,
    pub choice: Choice,
    /// A text's score is its log-probability over this power of its length.
    pub length_penalty: f32,
    /// How many of the most likely tokens to report at each position.
    pub most_likely: usize,
    pub vocabulary: usize,
}

/// A finished text.
#[derive(Clone, Debug, Default)]
pub struct Hypothesis {
    /// After the decoder's first token, and with any end token.
    pub tokens: Vec<u32>,
    /// For each token after the prompt, as the rules leave it.
    pub logprobs: Vec<f32>,
    /// For each of those, the model's own.
    pub most_likely: Vec<Vec<(u32, f32)>>,
    pub score: f32,
    /// Whether the limit on its length ended it.
    pub is_cut: bool,
}

#[derive(Default)]
struct Beam {
    /// With the decoder's first.
    tokens: Vec<u32>,
    logprobs: Vec<f32>,
    most_likely: Vec<Vec<(u32, f32)>>,
    total: f32,
    pages: Vec<Rc<Page>>,
}

struct Candidate {
    beam: usize,
    token: u32,
    logprob: f32,
    total: f32,
}

pub struct Search<'a> {
    decoding: &'a Decoding,
    /// The tokens after the prompt, where they are only to be scored.
    target: Option<&'a [u32]>,
    pub source: Source,
    /// Of the token that runs next.
    position: usize,
    beams: Vec<Beam>,
    /// Earlier ones, without their pages. Allocating anew would take most of a step's time on the host.
    spare: Vec<Beam>,
    /// For each beam of the step that is running.
    verdicts: Vec<Verdict>,
    /// The best first.
    pub finished: Vec<Hypothesis>,
}

impl Decoding {
    pub(crate) fn width(&self) -> usize {
        if let Choice::Beams(width, _) = self.choice { width } else { 1 }
    }

    /// How many of a row's best tokens can matter.
    pub(crate) fn shortlist(&self) -> usize {
        let count = match self.choice {
            // So that enough go on, however many end.
            Choice::Beams(width, _) => width * (1 + self.rules.ends.len().max(1)),
            Choice::Sample(sampling) if sampling.temperature == 0.0 => 1,
            Choice::Sample(sampling) if sampling.top_k > 0 => sampling.top_k,
            Choice::Sample(_) => self.vocabulary,
        };
        count.max(self.most_likely).min(self.vocabulary)
    }

    fn score(&self, total: f32, length: usize) -> f32 {
        total / ((length - self.prompt.len()) as f32).powf(self.length_penalty)
    }
}

impl<'a> Search<'a> {
    pub fn new(decoding: &'a Decoding, target: Option<&'a [u32]>, source: Source) -> Self {
        let (logprobs, most_likely, pages, spare, verdicts, finished) = Default::default();
        let beams = vec![Beam { tokens: decoding.prompt.clone(), logprobs, most_likely, total: 0.0, pages }];
        Self { decoding, target, source, position: 0, beams, spare, verdicts, finished }
    }

    /// Each may take a page for the next step.
    pub fn rows(&self) -> usize {
        self.beams.len()
    }

    pub fn is_done(&self) -> bool {
        self.beams.is_empty()
    }

    /// The next step's spans, each with the tokens to set apart. A beam that shares the page that it is to write gets
    /// a copy of it.
    pub fn plan(&mut self, pool: &Pool) -> Vec<(Span, Vec<u32>)> {
        let verdict = |beam: &Beam| match self.target {
            _ if self.position + 1 < beam.tokens.len() => Verdict::default(),
            Some(target) => Verdict::of(target[beam.logprobs.len()]),
            None => self.decoding.rules.after(&beam.tokens),
        };
        self.verdicts = self.beams.iter().map(verdict).collect();
        let (start, source) = (self.position, self.source);
        let span = |(beam, verdict): (&mut Beam, &Verdict)| {
            let shared = beam.pages.pop_if(|last| !start.is_multiple_of(PAGE) && Rc::strong_count(last) > 1);
            if beam.pages.len() <= start / PAGE {
                beam.pages.push(pool.take());
            }
            let (tokens, pages) =
                (vec![Token::Known(beam.tokens[start])], beam.pages.iter().map(|page| page.number).collect());
            let fork = shared.map(|page| page.number);
            (Span { start, source, fork, ..Span::of(tokens, pages) }, verdict.apart.clone())
        };
        self.beams.iter_mut().zip(&self.verdicts).map(span).collect()
    }

    /// Takes a shortlist for each span.
    pub fn advance(&mut self, lists: &[Shortlist]) -> Result<(), Error> {
        self.position += 1;
        let totals =
            Vec::from_iter(lists.iter().map(|list| log_sum(list.log_sum, list.apart.iter().copied())));
        if !totals.iter().all(|total| total.is_finite()) {
            return Err(Error::NonFinite);
        }
        if self.position < self.decoding.prompt.len() {
            return Ok(());
        }
        let (decoding, length) = (self.decoding, self.position + 1);
        let last =
            self.target.map_or(decoding.rules.max_length, |target| decoding.prompt.len() + target.len());
        let (width, mut going_on) = (decoding.width(), Vec::with_capacity(decoding.width()));
        for (rank, candidate) in self.candidates(lists, &totals).into_iter().enumerate() {
            let (parent, verdict) = (&self.beams[candidate.beam], &self.verdicts[candidate.beam]);
            let mut child = || {
                parent.child(
                    self.spare.pop().unwrap_or_default(),
                    &candidate,
                    most_likely(verdict, &lists[candidate.beam], totals[candidate.beam], decoding),
                )
            };
            let is_end = self.target.is_none() && decoding.rules.ends.contains(&candidate.token);
            if !is_end && length < last {
                going_on.push(child());
                if going_on.len() == width {
                    break;
                }
            } else if rank < width {
                let Beam { tokens, logprobs, most_likely, total, .. } = child();
                let is_cut = self.target.is_none() && (!is_end || verdict.forced.is_some());
                let (tokens, score) = (tokens[1..].into(), decoding.score(total, length));
                self.finished.push(Hypothesis { tokens, logprobs, most_likely, score, is_cut });
            }
        }
        self.finished.sort_by(|first, second| second.score.total_cmp(&first.score));
        self.finished.truncate(width);
        self.beams.iter_mut().for_each(|beam| beam.pages.clear());
        self.spare.append(&mut self.beams);
        if going_on.first().is_some_and(|best| self.may_improve(best)) {
            self.beams = going_on;
        }
        Ok(())
    }

    /// The best first. Where only one is to go on, only that.
    fn candidates(&self, lists: &[Shortlist], totals: &[f32]) -> Vec<Candidate> {
        let Decoding { rules, choice, .. } = self.decoding;
        let candidate = |beam: usize, (token, logprob)| Candidate {
            beam,
            token,
            logprob,
            total: self.beams[beam].total + logprob,
        };
        if self.target.is_some() {
            return vec![candidate(0, (self.verdicts[0].apart[0], lists[0].apart[0] - totals[0]))];
        }
        let allowed = |beam: usize| rules.allowed(&self.verdicts[beam], &lists[beam], totals[beam]);
        if let Choice::Sample(sampling) = choice {
            // Here `transformers` applies its penalty to logits, and not to log-probabilities.
            let logits = Vec::from_iter(rules.allowed(&self.verdicts[0], &lists[0], 0.0).map(|own| own.1));
            let drawn = sampling.sample(&logits, self.position).and_then(|at| allowed(0).nth(at as usize));
            return Vec::from_iter(drawn.map(|own| candidate(0, own)));
        }
        let mut all = Vec::with_capacity(lists.len() * self.decoding.shortlist());
        (0..lists.len()).for_each(|beam| all.extend(allowed(beam).map(|own| candidate(beam, own))));
        all.sort_by(|first, second| second.total.total_cmp(&first.total));
        all
    }

    fn may_improve(&self, best: &Beam) -> bool {
        let Choice::Beams(width, stopping) = self.decoding.choice else { return true };
        let Some(worst) = self.finished.get(width - 1) else { return true };
        let length = match stopping {
            EarlyStopping::Enough => return false,
            EarlyStopping::Never if self.decoding.length_penalty > 0.0 => self.decoding.rules.max_length,
            _ => best.tokens.len(),
        };
        self.decoding.score(best.total, length) > worst.score
    }
}

impl Beam {
    /// In the memory of `child`.
    fn child(&self, mut child: Self, candidate: &Candidate, most_likely: Option<Vec<(u32, f32)>>) -> Self {
        child.tokens.clone_from(&self.tokens);
        child.tokens.push(candidate.token);
        child.logprobs.clone_from(&self.logprobs);
        child.logprobs.push(candidate.logprob);
        child.most_likely.clone_from(&self.most_likely);
        child.most_likely.extend(most_likely);
        child.pages.clone_from(&self.pages);
        Self { total: candidate.total, ..child }
    }
}

fn most_likely(
    verdict: &Verdict,
    list: &Shortlist,
    total: f32,
    decoding: &Decoding,
) -> Option<Vec<(u32, f32)>> {
    (decoding.most_likely > 0).then(|| {
        let apart = verdict.apart.iter().copied().zip(list.apart.iter().copied());
        let mut all = Vec::from_iter(
            list.best.iter().copied().chain(apart).map(|(token, logit)| (token, logit - total)),
        );
        all.sort_by(|first, second| second.1.total_cmp(&first.1));
        all.truncate(decoding.most_likely);
        all
    })
}
