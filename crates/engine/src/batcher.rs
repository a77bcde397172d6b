//! The one generation loop. It runs on the model's thread, and batches the replies of all who call.

use std::collections::{HashMap, VecDeque};

use portfire_chat::{Generated, Generation};
use portfire_sched::{Embedded, Id, Request};

use crate::runner::{Runner, Stepped};
use crate::vision::Waiting;
use crate::worker::{self, Worker};
use crate::{Error, Result, device};

/// Where one reply's tokens go. It is called on the model's thread, and must not wait.
pub trait Listener: Send {
    /// An error is the last that it hears.
    fn hear(&mut self, token: Result<Generated>);

    /// Told of each step that gave it no token, as within a long prompt.
    fn wait(&mut self) {}

    /// Ends the reply.
    fn has_left(&self) -> bool;
}

struct Running {
    tokens_left: usize,
    stop_tokens: Vec<u32>,
    is_seeded: bool,
    listener: Box<dyn Listener>,
}

pub(crate) struct Batcher {
    pub runner: Runner,
    replies: HashMap<Id, Running>,
    /// Oldest first.
    waiting: VecDeque<Waiting>,
    /// Why the device can do no more.
    loss: Option<Error>,
    pub on_loss: Box<dyn FnMut(&Error) + Send>,
}

impl Batcher {
    pub fn new(runner: Runner) -> Self {
        Self {
            runner,
            replies: HashMap::new(),
            waiting: VecDeque::new(),
            loss: None,
            on_loss: Box::new(|_| {}),
        }
    }

    /// Runs `work` on the model's thread, between two steps.
    pub fn with_runner<T: Send + 'static>(
        worker: &Worker<Self>,
        work: impl FnOnce(&mut Runner) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        worker.call(|batcher| {
            let _turn = device::take_turn(&batcher.runner.executor.parts().placement);
            work(&mut batcher.runner)
        })
    }

    pub fn submit(
        &mut self,
        generation: Generation,
        embedded: Vec<Embedded>,
        mut listener: Box<dyn Listener>,
    ) {
        if let Some(error) = &self.loss {
            listener.hear(Err(error.clone()));
        } else if generation.images.is_empty() {
            self.begin(generation, embedded, listener);
        } else {
            self.waiting.push_back(Waiting::new(generation, listener));
        }
    }

    fn begin(&mut self, generation: Generation, embedded: Vec<Embedded>, listener: Box<dyn Listener>) {
        let Generation { prompt, images, max_tokens, stop_tokens, sampling, host_sampler, scope, is_seeded } =
            generation;
        let grids = images.into_iter().flat_map(|shown| shown.grids).collect();
        let id = self
            .runner
            .submit(Request { prompt, embedded, grids, max_tokens, sampling, scope }, host_sampler);
        // How many rows a step has depends on timing, and a card rounds them otherwise for each number.
        if !(is_seeded && self.runner.executor.parts().is_on_card()) {
            self.runner.speculate(id, &stop_tokens);
        }
        self.replies.insert(id, Running { tokens_left: max_tokens, stop_tokens, is_seeded, listener });
    }

    /// Runs a step, and says whether any reply goes on.
    pub fn advance(&mut self) -> bool {
        if self.replies.is_empty() && self.waiting.is_empty() {
            return false;
        }
        let _turn = device::take_turn(&self.runner.executor.parts().placement);
        self.look();
        if let Err(error) = self.step() {
            self.fail(&error);
            (self.on_loss)(&error);
            self.loss = Some(error);
        }
        !(self.replies.is_empty() && self.waiting.is_empty())
    }

    /// Goes on with the images of the reply that has waited longest.
    fn look(&mut self) {
        self.waiting.retain(|waiting| !waiting.listener.has_left());
        let Some(mut first) = self.waiting.pop_front() else { return };
        match first.advance(&mut self.runner) {
            Ok(true) => self.begin(first.generation, first.embedded, first.listener),
            Ok(false) => {
                first.listener.wait();
                self.waiting.push_front(first);
            }
            Err(error) => first.listener.hear(Err(error)),
        }
    }

    fn step(&mut self) -> Result<()> {
        self.replies
            .extract_if(|_, reply| reply.listener.has_left())
            .for_each(|(id, _)| self.runner.finish(id));
        let is_seeded = self.replies.values().any(|reply| reply.is_seeded);
        self.runner.executor.parts().cache.device_map.set_repeatable(is_seeded);
        let stepped = self.runner.step()?;
        if stepped.is_empty() {
            self.replies.values_mut().for_each(|reply| reply.listener.wait());
        }
        for stepped in stepped {
            let (speculation, Stepped { id, reused, sampled, .. }) = (stepped.speculation(), stepped);
            let reply = self.replies.get_mut(&id).expect("only submitted sequences run");
            reply.tokens_left -= 1;
            let goes_on = reply.tokens_left > 0
                && sampled.as_ref().is_ok_and(|sampled| !reply.stop_tokens.contains(&sampled.token));
            reply.listener.hear(sampled.map(|sampled| Generated { sampled, reused, speculation }));
            if !goes_on {
                self.replies.remove(&id);
                self.runner.finish(id);
            }
        }
        if self.replies.is_empty() { self.runner.settle() } else { Ok(()) }
    }

    fn fail(&mut self, error: &Error) {
        self.replies.drain().for_each(|(_, mut reply)| reply.listener.hear(Err(error.clone())));
        self.waiting.drain(..).for_each(|mut waiting| waiting.listener.hear(Err(error.clone())));
    }
}

impl Drop for Batcher {
    /// Otherwise its replies would seem to have been cancelled.
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.fail(&worker::ended());
        }
    }
}
