//! Many recordings, or the parts of one, sharing each step of the decoder. A slot that falls free takes the
//! next track at once, and results are handed over in order.

use std::collections::VecDeque;
use std::iter::Enumerate;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::vec;

use portfire_audio::{Audio, HOP, Mel, RATE, Segment};
use portfire_sched::Batch;

use crate::feed::{Feed, Next};
use crate::rules::{Prompt, Rules};
use crate::track::Track;
use crate::window::Window;
use crate::{Dimensions, Network, TranscribeSettings};

/// While audio is awaited, the caller has a turn this often. One whose turns take longer never waits.
const TURN: Duration = Duration::from_millis(1);

/// All the events of one recording come before any of the next.
pub enum Event {
    Segment(Segment),
    /// Seconds that are done, and the recording's length if it is known.
    Progress(f64, Option<f64>),
    /// The recording is over: its language, or why it could not be read to its end.
    End(portfire_audio::Result<Option<String>>),
    /// A step has run, or audio is awaited. It is only a chance to break off.
    Step,
}

/// One track, with the events that wait for the tracks before it.
#[derive(Default)]
struct Job {
    recording: usize,
    /// `None` when it is over.
    track: Option<Track>,
    /// With its slot. `None` in a silence too, and while audio is awaited.
    window: Option<(usize, Window)>,
    events: Vec<Event>,
    /// The length of the whole recording, where the track is only a part of it.
    whole: Option<Option<f64>>,
}

/// The recording that is being cut into parts.
struct Cutting {
    recording: usize,
    parts: Feed<Option<Audio>>,
    prompt: Prompt,
}

struct Queue<'a, N> {
    network: &'a mut N,
    dimensions: Dimensions,
    rules: &'a Rules,
    settings: &'a TranscribeSettings,
    mel: Arc<Mel>,
    prompt: Prompt,
    recordings: Enumerate<vec::IntoIter<Audio>>,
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
    let (mel, prompt) = (Arc::new(Mel::new(dimensions.bands)), rules.prompt(settings, dimensions)?);
    let (recordings, jobs) = (recordings.into_iter().enumerate(), VecDeque::new());
    let mut queue =
        Queue { network, dimensions, rules, settings, mel, prompt, recordings, cutting: None, jobs };
    let mut deadline = Instant::now();
    while !queue.jobs.is_empty() || queue.has_more() {
        while queue.can_admit() && queue.admit(deadline) {}
        for index in 0..queue.jobs.len() {
            queue.open_window(index, deadline)?;
        }
        // No step runs without a window that is on its way, so that batches do not depend on timing.
        if !queue.can_admit() && queue.jobs.iter().all(|job| job.track.is_none() || job.window.is_some()) {
            queue.step()?;
        }
        deadline = Instant::now() + TURN;
        if queue.hand_over(on_event).is_break() {
            break;
        }
    }
    Ok(())
}

impl<N: Network> Queue<'_, N> {
    fn has_more(&self) -> bool {
        self.cutting.is_some() || self.recordings.len() > 0
    }

    fn can_admit(&self) -> bool {
        let running = self.jobs.iter().filter(|job| job.track.is_some());
        // Later parts wait for the first to find the language.
        let is_waiting = self.cutting.as_ref().is_some_and(|cutting| {
            cutting.prompt.lacks_language() && running.clone().any(|job| job.recording == cutting.recording)
        });
        self.has_more() && running.count() < self.dimensions.slots && !is_waiting
    }

    /// Adds a job, if its audio is ready by then.
    fn admit(&mut self, deadline: Instant) -> bool {
        let frames = self.dimensions.frames;
        let track = |audio, prompt: &Prompt| {
            Track::new(Feed::windows(audio, self.mel.clone(), frames), prompt.clone())
        };
        let Some(Cutting { recording, parts, prompt }) = &self.cutting else {
            let Some((recording, audio)) = self.recordings.next() else { return false };
            if self.settings.split {
                let parts = Feed::parts(audio, frames * HOP);
                self.cutting = Some(Cutting { recording, parts, prompt: self.prompt.clone() });
            } else {
                self.jobs.push_back(Job {
                    recording,
                    track: Some(track(audio, &self.prompt)),
                    ..Job::default()
                });
            }
            return true;
        };
        let Some(reading) = parts.take(deadline) else { return false };
        let mut job = Job { recording: *recording, whole: Some(reading.seconds), ..Job::default() };
        if let Ok(Some(part)) = reading.next {
            job.track = Some(track(part, prompt));
        } else {
            job.events.push(Event::End(reading.next.map(|_| self.rules.language(prompt).map(String::from))));
            self.cutting = None;
        }
        self.jobs.push_back(job);
        true
    }

    /// Has a free slot listen to the job's next window if that is ready by then, or else skips it or ends the job.
    fn open_window(&mut self, index: usize, deadline: Instant) -> Result<(), N::Error> {
        let Job { track: Some(track), window: None, events, whole, .. } = &mut self.jobs[index] else {
            return Ok(());
        };
        let Some(reading) = track.next_window(deadline) else { return Ok(()) };
        events.push(Event::Progress(reading.position as f64 / RATE as f64, whole.unwrap_or(reading.seconds)));
        match reading.next {
            Ok(Next::Skipped) => {}
            Ok(Next::Window { features, .. }) => {
                let prompt = track.prompt.clone();
                let is_taken = |slot| {
                    self.jobs.iter().any(|job| job.window.as_ref().is_some_and(|(own, _)| *own == slot))
                };
                let slot = (0..).find(|&slot| !is_taken(slot)).expect("some slot is free");
                let window = Window::new(self.rules, prompt, slot, self.dimensions, self.settings.fallback);
                self.jobs[index].window = Some((slot, window));
                self.network.listen(slot, &features)?;
            }
            end => {
                let language = self.rules.language(&track.prompt).map(String::from);
                // The end of a part is not that of its recording.
                events.extend(whole.is_none().then(|| Event::End(end.map(|_| language))));
                self.jobs[index].track = None;
            }
        }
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
        self.cutting
            .as_ref()
            .map_or(ControlFlow::Continue(()), |cutting| on_event(cutting.recording, Event::Step))
    }

    fn step(&mut self) -> Result<(), N::Error> {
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
                cutting.prompt.language = track.prompt.language;
            }
        }
        Ok(())
    }
}
