//! Many sources at once. New ones are encoded as others finish, so that steps stay full.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::ops::ControlFlow;

use portfire_sched::{Batch, PAGE, Span};

use crate::pages::{Pool, first_gap};
use crate::search::Search;
use crate::{Decoding, Error, Hypothesis, Network, Pending, Room};

/// One source.
#[derive(Clone, Debug)]
pub struct Job {
    /// Not empty, and within the room for sources.
    pub source: Vec<u32>,
    /// Not empty: the tokens after the prompt, where they are only to be scored.
    pub target: Option<Vec<u32>>,
}

struct Running<'a> {
    job: usize,
    /// Counts up as jobs are admitted.
    ticket: usize,
    search: Search<'a>,
}

struct Queue<'a, E> {
    decoding: &'a Decoding,
    jobs: &'a [Job],
    room: Room,
    pool: Pool,
    waiting: VecDeque<usize>,
    tickets: usize,
    /// Those of the next step. Here and below, the oldest are first.
    running: Vec<Running<'a>>,
    started: VecDeque<(Vec<Running<'a>>, Pending<E>)>,
}

/// Each job's texts, the best first. `goes_on` is told after each step which jobs that has finished. If it breaks off,
/// the unfinished have no texts.
pub fn run<N: Network>(
    network: &mut N,
    decoding: &Decoding,
    jobs: &[Job],
    goes_on: &mut dyn FnMut(&[usize]) -> ControlFlow<()>,
) -> Result<Vec<Vec<Hypothesis>>, N::Error> {
    let (room, mut order) = (network.room(), Vec::from_iter(0..jobs.len()));
    // The longest first, so that the last steps wait for short ones.
    order.sort_by_key(|&job| Reverse(jobs[job].source.len()));
    let (pool, (tickets, running, started)) = (Pool::new(room.pages), Default::default());
    let mut queue = Queue { decoding, jobs, room, pool, waiting: order.into(), tickets, running, started };
    let texts = queue.run(network, goes_on);
    // Nothing may be left under way, and a failure of theirs is of no more interest.
    queue.started.into_iter().for_each(|(_, pending)| drop(pending()));
    texts
}

impl<'a, E: From<Error>> Queue<'a, E> {
    fn run(
        &mut self,
        network: &mut impl Network<Error = E>,
        goes_on: &mut dyn FnMut(&[usize]) -> ControlFlow<()>,
    ) -> Result<Vec<Vec<Hypothesis>>, E> {
        let mut texts = vec![Vec::new(); self.jobs.len()];
        loop {
            while self.started.len() < self.room.steps && self.start(network)? {}
            let Some((running, pending)) = self.started.pop_front() else { return Ok(texts) };
            let (lists, mut done) = (pending()?, Vec::new());
            let mut lists = &lists[..];
            for mut own in running {
                let search = &mut own.search;
                search
                    .advance(lists.split_off(..search.rows()).expect("there is a shortlist for each span"))?;
                if search.is_done() {
                    texts[own.job] = own.search.finished;
                    done.push(own.job);
                } else {
                    self.running.push(own);
                }
            }
            if goes_on(&done).is_break() {
                return Ok(texts);
            }
        }
    }

    /// Says whether there was a step to start.
    fn start(&mut self, network: &mut impl Network<Error = E>) -> Result<bool, E> {
        // Not for each that finishes: the encoder is quicker with many.
        if 4 * self.running.len() * self.decoding.width() <= 3 * self.room.rows {
            while let Some(batch) = self.admit() {
                network.encode(&batch)?;
            }
        }
        self.make_room()?;
        if self.running.is_empty() {
            return Ok(false);
        }
        let (spans, apart): (_, Vec<_>) =
            self.running.iter_mut().flat_map(|own| own.search.plan(&self.pool)).unzip();
        let pending = network.start(&Batch { spans }, &apart, self.decoding.shortlist())?;
        self.started.push_back((std::mem::take(&mut self.running), pending));
        Ok(true)
    }

    fn all(&self) -> impl Iterator<Item = &Running<'a>> {
        self.started.iter().flat_map(|step| &step.0).chain(&self.running)
    }

    /// As many waiting jobs as one step of the encoder takes, and the cache has room for.
    fn admit(&mut self) -> Option<Batch> {
        let (mut batch, mut tokens) = (Batch::default(), 0);
        while let Some(&job) = self.waiting.front() {
            let (Job { source, target }, rows) =
                (&self.jobs[job], (self.running.len() + 1) * self.decoding.width());
            tokens += source.len();
            let fits = rows <= self.room.rows.min(self.pool.free()) && tokens <= self.room.source_tokens;
            let taken = self.all().map(|own| own.search.source.pages());
            let gap = first_gap(taken, source.len().div_ceil(PAGE) as u32, self.room.source_pages as u32);
            let Some(first_page) = gap.filter(|_| fits || self.all().next().is_none()) else { break };
            let span = Span::encoding(first_page, source);
            let search = Search::new(self.decoding, target.as_deref(), span.source);
            self.running.push(Running { job, ticket: self.tickets, search });
            self.tickets += 1;
            batch.spans.push(span);
            self.waiting.pop_front();
        }
        (!batch.spans.is_empty()).then_some(batch)
    }

    /// When pages run out, the youngest searches give up theirs, and start again later. One that is under way is the last
    /// of its step, whose further shortlists are then passed over.
    fn make_room(&mut self) -> Result<(), Error> {
        while self.pool.free() < self.running.iter().map(|own| own.search.rows()).sum() {
            if self.all().count() == 1 {
                return Err(Error::Full(self.decoding.width()));
            }
            let steps = self.started.iter_mut().map(|step| &mut step.0).chain([&mut self.running]);
            let youngest = steps.max_by_key(|step| step.last().map(|own| own.ticket)).and_then(Vec::pop);
            self.waiting.push_front(youngest.expect("there are several").job);
        }
        Ok(())
    }
}
