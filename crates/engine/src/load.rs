//! From a model's name to a model on its device: measure, plan, load, warm up.

use std::num::NonZeroUsize;
use std::rc::Rc;

use portfire_chat::TextModel;
use portfire_devices::Card;
use portfire_formats::{Checkpoint, Config, is_task_head};
use portfire_nn::{Cache, Capacity, Kernels, KvCache, Ledger, Placement, Source, Spread};
use portfire_text::{ChatTemplate, Defaults, Tokenizer};

use crate::engine::Facts;
use crate::executor::{self, Parts};
use crate::plan::{Demands, Plan};
use crate::registry::{self, Build};
use crate::runner::Runner;
use crate::{Error, Options, Quant, Result, device, fetch, progress};

/// What `transformers` assumes of a Llama that does not say.
const ASSUMED_LENGTH: usize = 2048;

/// A checkpoint, and the devices that it is to run on.
pub struct Loader<'a> {
    pub card: Card,
    pub placement: Placement,
    /// The rest of a list.
    pub others: Vec<Card>,
    pub checkpoint: Checkpoint,
    pub options: &'a Options,
    /// Other models wait until this one is ready.
    _turn: device::Turn,
}

impl<'a> Loader<'a> {
    /// `accept` is as in [`fetch::open`].
    pub fn open<T>(
        name: &str,
        options: &'a Options,
        accept: impl FnOnce(&Config) -> Result<T>,
    ) -> Result<Self> {
        options.check()?;
        let mut others = device::choose(&options.device)?;
        let card = others.remove(0);
        let placement = device::open(&card, options.kernels)?;
        let checkpoint = fetch::open(name, accept)?;
        Ok(Self { _turn: device::take_turn(&placement), card, placement, others, checkpoint, options })
    }

    pub fn source(&'a self, spread: &'a Spread) -> Source<'a> {
        Source { checkpoint: &self.checkpoint, spread, quant: self.options.quant.map(Quant::dtype) }
    }

    /// Checks every tensor's name and shape. The model that it gives has no matrices, and cannot run.
    pub fn measure<M: ?Sized>(&self, build: &Build<M>) -> Result<(Ledger, Box<M>)> {
        let (ledger, model) = self.source(&Spread::on(&self.placement)).measure(&**build)?;
        if ledger.unquantized > 0 {
            log::warn!(
                "{} tensors keep their type, since their rows are not whole blocks of 32",
                ledger.unquantized
            );
        }
        let unused = self.checkpoint.unused(|name| ledger.used.contains_key(name));
        if let Some(head) = unused.iter().find(|name| is_task_head(name)) {
            return Err(registry::headless(head));
        }
        if !unused.is_empty() {
            log::warn!(
                "the `{}` model has no use for {} of the checkpoint's tensors, such as {}\n  \
                 if they are part of the network, its answers will be wrong",
                self.checkpoint.config().model_type(),
                unused.len(),
                unused[..unused.len().min(3)].join(", "),
            );
        }
        Ok((ledger, model))
    }

    pub fn load<M: ?Sized>(
        &self,
        build: &Build<M>,
        ledger: &Ledger,
        plan: &Plan,
    ) -> Result<(Box<M>, Rc<Cache>)> {
        let task = progress::begin("loading");
        let model = self
            .source(&plan.spread)
            .load(&**build, &|bytes| task.advance(bytes as u64, ledger.bytes as u64))?;
        drop(task);
        let cache = Cache::new(plan.spread.clone(), &ledger.state, plan.capacity);
        if self.kernels(&cache) == "mixed" {
            if plan.capacity.values != KvCache::F16 {
                return Err(Error::Input(
                    "this model's heads are too long for a quantised cache on a GPU".into(),
                ));
            }
            log::warn!(
                "this model's heads are too long for the fused attention: it runs as its slower plain twin"
            );
        }
        Ok((model, Rc::new(cache)))
    }

    pub fn kernels(&self, cache: &Cache) -> &'static str {
        match self.options.kernels {
            Kernels::Plain => "plain",
            _ if cache.has_plain_layer() => "mixed",
            _ => "fused",
        }
    }

    /// The context that was asked for, or else the model's own. `most` is a limit of its architecture.
    fn wanted_context(&self, most: Option<usize>) -> Result<usize> {
        /// A longer context is had by asking: its cache can take more memory than the weights.
        const LONGEST_DEFAULT: usize = 32_768;
        let stated = self.checkpoint.config().get("max_position_embeddings")?.map(NonZeroUsize::get);
        let (trained, most) = (stated.or(most).unwrap_or(ASSUMED_LENGTH), most.unwrap_or(usize::MAX));
        let context = self.options.context.unwrap_or(trained.min(most).clamp(1, LONGEST_DEFAULT));
        if context > most {
            return Err(Error::Input(format!(
                "this model's context is at most {most} tokens, not {context}"
            )));
        }
        if context > trained {
            log::warn!(
                "a context of {context} is longer than the {trained} tokens that this model was trained for"
            );
        }
        Ok(context)
    }
}

pub fn engine(name: &str, options: &Options) -> Result<(Runner, Facts)> {
    let loader = Loader::open(name, options, registry::decoder)?;
    let (checkpoint, build) = (&loader.checkpoint, registry::decoder(loader.checkpoint.config())?);
    // Token ids need no tokenizer, so a broken one is an error only where it is used.
    let tokenizer = match Tokenizer::load(checkpoint) {
        Ok(tokenizer) => tokenizer
            .ok_or_else(|| "this model has no tokenizer\n  give it token ids, with --token-ids".into()),
        Err(error) => Err(error.to_string()),
    };
    let template = match (ChatTemplate::load(checkpoint, options.chat_template.as_deref())?, options.thinking)
    {
        (Some(template), Some(enabled)) => Some(template.with_thinking(enabled)?),
        (None, Some(_)) => {
            return Err(Error::Text("this model has no chat template, and so no thinking switch".into()));
        }
        (template, None) => template,
    };
    let defaults = Defaults::load(checkpoint, tokenizer.as_ref().ok())?;

    let (ledger, measured) = loader.measure(&build)?;
    if ledger.state.looks_ahead() {
        return Err(Error::Model("a model that generates text needs causal attention in every layer".into()));
    }
    let (vocabulary, context) = (measured.vocabulary(), loader.wanted_context(measured.max_context())?);
    drop(measured);
    let wanted = Capacity {
        sequences: options.sequences,
        context,
        pool: options.cache_tokens,
        step_tokens: options.step_tokens,
        values: options.kv_cache,
        ..Capacity::default()
    };
    let demands = Demands { capacity: wanted, is_firm: options.context.is_some(), vocabulary, advice: None };
    let plan = loader.plan(&build, &ledger, demands)?;

    let (model, cache) = loader.load(&build, &ledger, &plan)?;
    let facts = Facts {
        text: TextModel::new(tokenizer, template, defaults, plan.capacity.context, vocabulary).into(),
        cards: plan.cards,
        spare: plan.spare,
        kernels: loader.kernels(&cache),
        step_weights: ledger.bytes - ledger.unread,
        embedding_width: model.embedding_width(),
        offloads_experts: cache.spread.offloads(),
    };
    let parts = Parts { model: model.into(), cache, placement: loader.placement };
    let executor = executor::new(parts, options, plan.spare.saturating_sub(plan.workspace) / 2)?;
    Ok((Runner::new(executor), facts))
}
