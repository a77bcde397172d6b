//! Many recordings, or the parts of one, sharing each step of the decoder. A slot that falls free takes the
//! next track at once, and results are handed over in order.

use std::collections::VecDeque;
use std::ops::ControlFlow;

use portfire_audio::{Audio, HOP, Mel, RATE, Segment, quietest_point};
use portfire_sched::Batch;

use crate::rules::{Prompt, Rules};
use crate::track::{Next, Track};
use crate::window::Window;
use crate::{Dimensions, Network, TranscribeSettings};

/// All the events of one recording come before any of the next.
pub enum Event {
    Segment(Segment),
    /// Seconds that are done, and the recording's length if it is known.
    Progress(f64, Option<f64>),
    /// The recording is over: its language, or why it could not be read to its end.
    End(portfire_audio::Result<Option<String>>),
    /// A step has run. It is only a chance to break off.
    Step,
}

/// One track, with the events that wait for the tracks before it.
#[derive(Default)]
struct Job {
    recording: usize,
    /// `None` when it is over.
    track: Option<Track>,
    /// With its slot. `None` in a silence, too.
    window: Option<(usize, Window)>,
    events: Vec<Event>,
    /// The length of the whole recording, where the track is only a part of it.
    whole: Option<Option<f64>>,
}

/// The recording that is being cut into parts.
struct Cutting {
    recording: usize,
    rest: Track,
}

struct Queue<'a, N> {
    network: &'a mut N,
    dimensions: Dimensions,
    rules: &'a Rules,
    settings: &'a TranscribeSettings,
    mel: Mel,
    prompt: Prompt,
    cutting: Option<Cutting>,
    jobs: VecDeque<Job>,
}

/// `on_event` is told each recording's place in the list, and can break off.
pub fn transcribe<N: Network>(
    network: &mut N,
    rules: &Rules,
    recordings: Vec<Audio>,
    settings: &TranscribeSettings,
    on_event: &mut dyn FnMut(usize, Event) -> ControlFlow<()>,
) -> Result<(), N::Error> {
    let dimensions = network.dimensions();
    let (mel, prompt) = (Mel::new(dimensions.bands), rules.prompt(settings, dimensions)?);
    let mut queue =
        Queue { network, dimensions, rules, settings, mel, prompt, cutting: None, jobs: VecDeque::new() };
    let mut recordings = recordings.into_iter().enumerate();
    loop {
        while queue.has_room() && queue.admit(&mut recordings) {
            queue.open_window(queue.jobs.len() - 1)?;
        }
        if queue.jobs.is_empty() || queue.hand_over(on_event).is_break() {
            return Ok(());
        }
        queue.step()?;
    }
}

impl<N: Network> Queue<'_, N> {
    fn has_room(&self) -> bool {
        let running = self.jobs.iter().filter(|job| job.track.is_some());
        // Later parts wait for the first to find the language.
        let is_waiting = self.cutting.as_ref().is_some_and(|cutting| {
            cutting.rest.prompt.lacks_language()
                && running.clone().any(|job| job.recording == cutting.recording)
        });
        running.count() < self.dimensions.slots && !is_waiting
    }

    /// Adds a job, if any audio is left.
    fn admit(&mut self, recordings: &mut impl Iterator<Item = (usize, Audio)>) -> bool {
        if self.cutting.is_none() {
            let Some((recording, audio)) = recordings.next() else { return false };
            let track = Track::new(audio, self.prompt.clone(), 0);
            if !self.settings.split {
                self.jobs.push_back(Job { recording, track: Some(track), ..Job::default() });
                return true;
            }
            self.cutting = Some(Cutting { recording, rest: track });
        }
        let Some(Cutting { recording, mut rest }) = self.cutting.take() else { return false };
        let (mut job, window) = (Job { recording, ..Job::default() }, self.dimensions.frames * HOP);
        match rest.audio.peek(window + 1) {
            Ok([]) => job.events.push(Event::End(Ok(self.rules.language(&rest.prompt).map(String::from)))),
            Err(error) => job.events.push(Event::End(Err(error))),
            Ok(samples) => {
                let length =
                    if samples.len() > window { quietest_point(&samples[..window]) } else { samples.len() };
                job.track = Some(Track::new(
                    Audio::samples(samples[..length].into()),
                    rest.prompt.clone(),
                    rest.position,
                ));
                job.whole = Some(rest.audio.seconds());
                rest.skip(length);
                self.cutting = Some(Cutting { recording, rest });
            }
        }
        self.jobs.push_back(job);
        true
    }

    /// Has a free slot listen to the job's next window, or else skips it or ends the job.
    fn open_window(&mut self, index: usize) -> Result<(), N::Error> {
        let is_taken =
            |slot| self.jobs.iter().any(|job| job.window.as_ref().is_some_and(|(own, _)| *own == slot));
        let slot = (0..).find(|&slot| !is_taken(slot)).expect("some slot is free");
        let job = &mut self.jobs[index];
        let Some(track) = &mut job.track else { return Ok(()) };
        let next = track.next_window(&self.mel, self.dimensions.frames);
        job.events.push(Event::Progress(
            track.position as f64 / RATE as f64,
            job.whole.unwrap_or(track.audio.seconds()),
        ));
        if let Ok(Next::Skipped) = next {
            return Ok(());
        }
        if let Ok(Next::Features(features)) = next {
            let window =
                Window::new(self.rules, track.prompt.clone(), slot, self.dimensions, self.settings.fallback);
            job.window = Some((slot, window));
            return self.network.listen(slot, &features);
        }
        let language = self.rules.language(&track.prompt).map(String::from);
        job.events.extend(job.whole.is_none().then(|| Event::End(next.map(|_| language))));
        job.track = None;
        Ok(())
    }

    fn hand_over(&mut self, on_event: &mut dyn FnMut(usize, Event) -> ControlFlow<()>) -> ControlFlow<()> {
        while let Some(job) = self.jobs.front_mut() {
            job.events.drain(..).try_for_each(|event| on_event(job.recording, event))?;
            if job.track.is_some() {
                return on_event(job.recording, Event::Step);
            }
            self.jobs.pop_front();
        }
        ControlFlow::Continue(())
    }

    fn step(&mut self) -> Result<(), N::Error> {
        for index in 0..self.jobs.len() {
            if matches!(self.jobs[index], Job { track: Some(_), window: None, .. }) {
                self.open_window(index)?;
            }
        }
        let spans_of = |job: &Job| job.window.as_ref().map_or(Vec::new(), |(_, window)| window.spans());
        let spans: Vec<_> = self.jobs.iter().map(spans_of).collect();
        let batch = Batch { spans: spans.concat() };
        if batch.spans.is_empty() {
            return Ok(());
        }
        let mut logits = self.network.step(&batch)?;
        let mut rest = &mut logits[..];
        for (index, spans) in spans.iter().enumerate() {
            let job = &mut self.jobs[index];
            let (Some((slot, window)), Some(track)) = (&mut job.window, &mut job.track) else { continue };
            let own =
                rest.split_off_mut(..spans.len() * self.dimensions.vocabulary).expect("each span has a row");
            let Some(heard) = window.advance(self.rules, own)? else { continue };
            let segments = track.take(heard, (self.network, *slot), self.rules, self.settings)?;
            job.events.extend(segments.into_iter().map(Event::Segment));
            job.window = None;
            if let Some(cutting) = self.cutting.as_mut().filter(|cutting| cutting.recording == job.recording)
            {
                cutting.rest.prompt.language = track.prompt.language;
            }
            self.open_window(index)?;
        }
        Ok(())
    }
}
