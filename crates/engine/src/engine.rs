//! A loaded model, ready for prompts.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use portfire_devices::Card;
use portfire_sched::{Id, Request, Sampling, Scope, Watch};
use portfire_text::{ChatTemplate, Defaults, Message, TextStream, Tokenizer};

use crate::error::{check_tokens, guarded};
use crate::reply::Reply;
use crate::runner::Runner;
use crate::{Completion, Error, Options, Result, Settings, interruptible, load};

/// Told each piece of new text; and nothing, between the chunks of a long prompt.
type OnText<'a> = &'a mut dyn FnMut(&str) -> ControlFlow<()>;

/// A model on a device, with its tokenizer and its cache. It stays on the thread that loaded it.
pub struct Engine {
    pub(crate) runner: Runner,
    pub(crate) cards: Vec<Card>,
    /// Bytes of the first that may still be taken.
    pub(crate) spare: u64,
    pub(crate) kernels: &'static str,
    pub(crate) context: usize,
    pub(crate) vocabulary: usize,
    /// The bytes of weights that every step reads.
    pub(crate) step_weights: usize,
    /// Or why there is none.
    pub(crate) tokenizer: std::result::Result<Tokenizer, String>,
    pub(crate) template: Option<ChatTemplate>,
    pub(crate) defaults: Defaults,
}

impl Engine {
    /// Loads a hub name, `name:file.gguf`, `name:Q4_K_M`, a folder or a `.gguf` file.
    pub fn load(model: &str, options: &Options) -> Result<Self> {
        guarded(|| load::engine(model, options))
    }

    /// What runs the model, with its number: `cpu`, `hip:1`, or `hip:0,hip:1`.
    pub fn device(&self) -> String {
        self.cards.iter().map(Card::to_string).collect::<Vec<_>>().join(",")
    }

    /// `fused`, `plain`, or `mixed` where a layer fell back to its plain twin.
    pub fn kernels(&self) -> &'static str {
        self.kernels
    }

    /// Whether steps replay a graph that the driver recorded.
    pub fn has_hardware_graph(&self) -> bool {
        self.runner.executor.has_hardware_graph()
    }

    /// The most tokens in a sequence: its prompt and its reply.
    pub fn context(&self) -> usize {
        self.context
    }

    /// Without one, a model takes and gives only token ids.
    pub fn has_tokenizer(&self) -> bool {
        self.tokenizer.is_ok()
    }

    /// The tokens of a raw prompt.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.tokenizer()?.encode(text)?)
    }

    /// The tokens of a conversation, up to where the assistant's reply begins.
    pub fn encode_chat(&self, messages: &[Message]) -> Result<Vec<u32>> {
        Ok(self.template()?.encode(self.tokenizer()?, messages)?)
    }

    /// Continues `prompt`. What it shares with an earlier one is taken from the cache.
    pub fn generate(&mut self, prompt: &[u32], settings: &Settings) -> Result<Completion> {
        self.stream(prompt, settings, |_| ControlFlow::Continue(()))
    }

    /// Like [`generate`](Self::generate), but hands over the text as it comes, in pieces that may be
    /// empty. `on_text` is called after every step, and can break off.
    pub fn stream(
        &mut self,
        prompt: &[u32],
        settings: &Settings,
        mut on_text: impl FnMut(&str) -> ControlFlow<()>,
    ) -> Result<Completion> {
        Ok(self.run(&[prompt], settings, &mut on_text)?.remove(0))
    }

    /// A reply to each prompt. [`Options::sequences`] of them run at once.
    pub fn generate_all(
        &mut self,
        prompts: &[impl AsRef<[u32]>],
        settings: &Settings,
    ) -> Result<Vec<Completion>> {
        interruptible::generate(self, prompts, settings, |_| ControlFlow::Continue(()))
    }

    pub(crate) fn tokenizer(&self) -> Result<&Tokenizer> {
        self.tokenizer.as_ref().map_err(|reason| Error::Text(reason.clone()))
    }

    pub(crate) fn template(&self) -> Result<&ChatTemplate> {
        self.tokenizer()?;
        let advice = "name one with --chat-template (chatml, llama2, llama3, mistral or a Jinja file), or use `generate --prompt`";
        self.template
            .as_ref()
            .ok_or_else(|| Error::Text(format!("this model has no chat template\n  {advice}")))
    }

    fn check(&self, prompt: &[u32]) -> Result<()> {
        match prompt.len() {
            0 => Err(Error::Input("the prompt is empty".into())),
            tokens if tokens > self.context => Err(Error::PromptTooLong { tokens, context: self.context }),
            _ => check_tokens(prompt, self.vocabulary),
        }
    }

    pub(crate) fn run(
        &mut self,
        prompts: &[&[u32]],
        settings: &Settings,
        on_text: OnText,
    ) -> Result<Vec<Completion>> {
        prompts.iter().try_for_each(|prompt| self.check(prompt))?;
        if !settings.stop.is_empty() {
            self.tokenizer()?;
        }
        let samplings =
            prompts.iter().map(|_| settings.sampling(&self.defaults)).collect::<Result<Vec<_>>>()?;
        let experts_before = self.runner.expert_counts()?;
        let mut replies = prompts
            .iter()
            .zip(samplings)
            .map(|(prompt, sampling)| self.submit(prompt, settings, sampling))
            .collect();
        if let Err(error) = self.drive(&mut replies, settings, on_text) {
            replies.keys().for_each(|&id| self.runner.finish(id));
            // The device may be lost: then the first error is still the one to report.
            let _ = self.runner.settle();
            return Err(error);
        }
        let hit_rate = (self.runner.expert_counts()? - experts_before).hit_rate();
        replies.values_mut().for_each(|reply| reply.completion.stats.expert_hit_rate = hit_rate);
        Ok(replies.into_values().map(|reply| reply.completion).collect())
    }

    fn submit(&mut self, prompt: &[u32], settings: &Settings, sampling: Sampling) -> (Id, Reply) {
        // A full context still gives one token, which needs no place in the cache.
        let max_tokens = settings.max_tokens.unwrap_or(usize::MAX).min((self.context - prompt.len()).max(1));
        let stream = self
            .tokenizer
            .as_ref()
            .ok()
            .map(|tokenizer| TextStream::new(tokenizer.clone(), prompt, &settings.stop));
        let watch =
            Watch { logprobs: Some(settings.logprobs).filter(|&count| count > 0), ..Watch::default() };
        let request = Request { prompt: prompt.into(), max_tokens, sampling, scope: Scope::default() };
        (self.runner.submit(request, watch), Reply::new(stream, prompt.len(), max_tokens))
    }

    fn drive(
        &mut self,
        replies: &mut BTreeMap<Id, Reply>,
        settings: &Settings,
        on_text: OnText,
    ) -> Result<()> {
        let stop_tokens = if settings.ignore_eos { &[] } else { &self.defaults.stop_tokens[..] };
        let mut running: Vec<Id> = replies.keys().copied().collect();
        loop {
            for id in running.extract_if(.., |id| replies[id].is_finished) {
                self.runner.finish(id);
            }
            if running.is_empty() {
                return self.runner.settle();
            }
            let mut text = String::new();
            for stepped in self.runner.step()? {
                let reply = replies.get_mut(&stepped.id).expect("only submitted sequences run");
                let shown = reply.completion.text.len();
                reply.push(stepped, stop_tokens)?;
                text += &reply.completion.text[shown..];
            }
            if on_text(&text).is_break() {
                replies.values_mut().filter(|reply| !reply.is_finished).for_each(Reply::cancel);
            }
        }
    }
}
