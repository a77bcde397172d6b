//! The one thread that drives the device. The models take turns, a step at a time.

use std::collections::{HashMap, VecDeque};
use std::mem::take;
use std::ops::ControlFlow;
use std::sync::mpsc::{Receiver, TryRecvError};

use portfire_engine::serving::{self, Runner, Stepped};
use portfire_engine::{Embedder, Error, Heard, Result, Transcriber};
use portfire_sched::{Id, Request};
use portfire_server::{
    Counts, Embed, Failure, Generate, Generated, Job, MAX_AUDIO_SECONDS, Transcribe, Transcribed,
};

/// Of texts that are embedded in one turn.
const TOKENS_IN_A_TURN: usize = 2048;

#[derive(Default)]
pub struct Loaded {
    pub runners: Vec<Runner>,
    pub embedders: Vec<Embedder>,
    pub transcribers: Vec<Transcriber>,
}

/// All but the speech models, which lend them a turn after each step of their own.
struct Turns {
    jobs: Receiver<Job>,
    /// Whether the server has gone.
    is_over: bool,
    generators: Vec<(Runner, HashMap<Id, Generate>)>,
    embedders: Vec<Embedder>,
    embeddings: VecDeque<(usize, Embed)>,
    recordings: VecDeque<(usize, Transcribe)>,
}

/// Ends when the server does, or when the device is lost.
pub fn work(Loaded { runners, embedders, mut transcribers }: Loaded, jobs: Receiver<Job>) -> Result<()> {
    let generators = runners.into_iter().map(|runner| (runner, HashMap::new())).collect();
    let (embeddings, recordings) = Default::default();
    let mut turns = Turns { jobs, is_over: false, generators, embedders, embeddings, recordings };
    while !turns.is_over {
        if let Some((model, job)) = turns.recordings.pop_front() {
            transcribe(&mut transcribers[model], job, &mut turns)?;
        } else if turns.is_idle()
            && let Ok(job) = turns.jobs.recv()
        {
            turns.accept(job);
        }
        turns.take_one()?;
    }
    Ok(())
}

impl Turns {
    fn is_idle(&self) -> bool {
        self.embeddings.is_empty() && self.generators.iter().all(|(_, replies)| replies.is_empty())
    }

    fn accept(&mut self, job: Job) {
        match job {
            Job::Generate(model, mut job) => {
                let (runner, replies) = &mut self.generators[model];
                let (prompt, scope) = (take(&mut job.prompt), take(&mut job.scope));
                let request = Request { prompt, max_tokens: job.max_tokens, sampling: job.sampling, scope };
                let id = runner.submit(request, take(&mut job.watch));
                replies.insert(id, job);
            }
            Job::Embed(model, job) => self.embeddings.push_back((model, job)),
            Job::Transcribe(model, job) => self.recordings.push_back((model, job)),
            Job::Count(model, answer) => {
                let runner = &self.generators[model].0;
                // A device that has failed ends the server at its next step.
                if let Ok(experts) = runner.expert_counts() {
                    let _ = answer.send(Counts {
                        census: runner.census(),
                        expert_hits: experts.hits,
                        expert_misses: experts.misses,
                    });
                }
            }
        }
    }

    fn take_one(&mut self) -> Result<()> {
        loop {
            match self.jobs.try_recv() {
                Ok(job) => self.accept(job),
                Err(reason) => break self.is_over = reason == TryRecvError::Disconnected,
            }
        }
        self.recordings.retain(|(_, job)| !job.events.is_closed());
        self.embeddings.retain(|(_, job)| !job.events.is_closed());
        for (runner, replies) in &mut self.generators {
            if let Err(error) = generate(runner, replies) {
                let failure = failure(&error);
                replies.drain().for_each(|(_, job)| drop(job.events.send(Err(failure.clone()))));
                return Err(error);
            }
        }
        self.embed()
    }

    fn embed(&mut self) -> Result<()> {
        let Some((model, mut job)) = self.embeddings.pop_front() else { return Ok(()) };
        let mut tokens = 0;
        let fills_turn = |text: &Vec<u32>| {
            tokens += text.len();
            tokens >= TOKENS_IN_A_TURN
        };
        let count = job.texts.iter().position(fills_turn).map_or(job.texts.len(), |last| last + 1);
        let rest = job.texts.split_off(count);
        match serving::embed(&mut self.embedders[model], &job.texts) {
            Ok(vectors) => vectors.into_iter().for_each(|vector| drop(job.events.send(Ok(vector)))),
            Err(error) => {
                let _ = job.events.send(Err(failure(&error)));
                return survive(error, || serving::recover_embedder(&self.embedders[model]));
            }
        }
        self.embeddings.extend((!rest.is_empty()).then_some((model, Embed { texts: rest, ..job })));
        Ok(())
    }
}

fn generate(runner: &mut Runner, replies: &mut HashMap<Id, Generate>) -> Result<()> {
    replies.extract_if(|_, job| job.events.is_closed()).for_each(|(id, _)| runner.finish(id));
    for Stepped { id, reused, drawn } in runner.step()? {
        let job = replies.get_mut(&id).expect("only submitted sequences run");
        job.max_tokens -= 1;
        let goes_on =
            job.max_tokens > 0 && drawn.as_ref().is_ok_and(|drawn| !job.stop_tokens.contains(&drawn.token));
        match drawn {
            Ok(drawn) => drop(job.events.send(Ok(Generated { drawn, reused }))),
            Err(error) => {
                let _ = job.events.send(Err(failure(&error)));
                // The runner has recovered already.
                survive(error, || Ok(()))?;
            }
        }
        if !goes_on {
            replies.remove(&id);
            runner.finish(id);
        }
    }
    if replies.is_empty() { runner.settle() } else { Ok(()) }
}

fn transcribe(transcriber: &mut Transcriber, job: Transcribe, others: &mut Turns) -> Result<()> {
    let Transcribe { audio, settings, events, place: _place } = job;
    let (mut seconds, mut turn) = (0.0, Ok(()));
    let outcome = transcriber.stream(vec![audio], &settings, |_, heard| {
        let event = match heard {
            Heard::Segment(segment) => Some(Ok(Transcribed::Segment(segment))),
            Heard::Progress(done, length) => {
                seconds = length.unwrap_or(done);
                let limit =
                    format!("the recording is longer than the limit of {} hours", MAX_AUDIO_SECONDS / 3600.0);
                (seconds.max(done) > MAX_AUDIO_SECONDS).then_some(Err(Failure::Request(limit)))
            }
            Heard::End(language) => Some(Ok(Transcribed::End { language, seconds })),
            Heard::Failure(error) => Some(Err(failure(&error))),
            _ => None,
        };
        let has_failed = matches!(event, Some(Err(_)));
        event.into_iter().for_each(|event| drop(events.send(event)));
        turn = others.take_one();
        if has_failed || turn.is_err() || events.is_closed() {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        }
    });
    turn?;
    let outcome = outcome.inspect_err(|error| drop(events.send(Err(failure(error)))));
    outcome.or_else(|error| survive(error, || serving::recover_transcriber(transcriber)))
}

fn failure(error: &Error) -> Failure {
    match error {
        Error::Input(_) | Error::Audio(_) => Failure::Request(error.to_string()),
        _ => Failure::Server(error.to_string()),
    }
}

/// Only a device that does not `recover` ends the server.
fn survive(error: Error, recover: impl FnOnce() -> Result<()>) -> Result<()> {
    match error {
        Error::Input(_) | Error::Audio(_) => return Ok(()),
        Error::Device(_) if recover().is_err() => return Err(error),
        _ => log::warn!("{error}"),
    }
    Ok(())
}
