//! From a model's name to an engine: measure, plan, load, warm up.

use std::num::NonZeroUsize;
use std::rc::Rc;

use portfire_devices::{Backend, Card};
use portfire_formats::Checkpoint;
use portfire_nn::{Cache, Kernels, Ledger, Model, Placement, Weights};
use portfire_sched::Limits;
use portfire_text::{ChatTemplate, Defaults, Tokenizer};

use crate::engine::Engine;
use crate::executor::{self, Parts};
use crate::memory::Needs;
use crate::runner::Runner;
use crate::{Error, Options, Quant, Result, device, progress};

pub type Build<'a> = &'a dyn Fn(&Weights) -> portfire_nn::Result<Box<dyn Model>>;

/// What `transformers` assumes of a Llama that does not say.
const ASSUMED_LENGTH: usize = 2048;

pub fn load(name: &str, options: &Options, build: Build) -> Result<Engine> {
    options.check()?;
    let (card, placement) = device::open(&options.device, options.kernels)?;
    let checkpoint = Checkpoint::open(name)?;
    // Token ids need no tokenizer, so a broken one is an error only where it is used.
    let tokenizer = match Tokenizer::load(&checkpoint) {
        Ok(tokenizer) => tokenizer
            .ok_or_else(|| "this model has no tokenizer\n  give it token ids, with --token-ids".into()),
        Err(error) => Err(error.to_string()),
    };
    let template = ChatTemplate::load(&checkpoint, options.chat_template.as_deref())?;
    let defaults = Defaults::load(&checkpoint, tokenizer.as_ref().ok())?;

    let quant = options.quant.map(Quant::dtype);
    let (ledger, measured) = Ledger::measure(&checkpoint, &placement, quant, build)?;
    check_use(&checkpoint, &ledger)?;
    let needs = needs(&ledger, measured.vocabulary(), &card, &placement, options);
    let context = plan_context(&checkpoint, &needs, &card, options)?;

    let bar = progress::loading(ledger.bytes);
    let model = Ledger::load(&checkpoint, &placement, quant, build, &|bytes| bar.set_position(bytes as u64))?;
    drop(bar);
    let pages = needs.pages(context);
    let cache = Rc::new(Cache::new(&placement, &ledger.attention, pages + 1));
    let kernels = match options.kernels {
        Kernels::Plain => "plain",
        _ if cache.has_plain_layer() => {
            log::warn!(
                "this model's heads are too long for the fused attention: it runs as its slower plain twin"
            );
            "mixed"
        }
        _ => "fused",
    };
    let vocabulary = model.vocabulary();
    let parts = Parts { model: model.into(), cache, placement, scratch_page: pages as u32 };
    let executor = executor::new(parts, options, context)?;
    let runner =
        Runner::new(executor, Limits { pages, rows: options.step_tokens, sequences: options.sequences });
    Ok(Engine { runner, card, kernels, context, vocabulary, needs, tokenizer, template, defaults })
}

/// A tensor that the model left out is a part of the network that it would silently skip.
fn check_use(checkpoint: &Checkpoint, ledger: &Ledger) -> Result<()> {
    if ledger.unquantized > 0 {
        log::warn!(
            "{} tensors keep their type, since their rows are not whole blocks of 32",
            ledger.unquantized
        );
    }
    let unused: Vec<&str> = checkpoint.names().filter(|name| !ledger.used.contains(*name)).collect();
    let Some(first) = unused.first() else { return Ok(()) };
    Err(Error::Model(format!(
        "the `{}` model has no use for {} of the checkpoint's tensors, such as `{first}`\n  \
         the checkpoint is of another architecture, or its settings do not match its weights",
        checkpoint.config().model_type(),
        unused.len(),
    )))
}

fn needs(ledger: &Ledger, vocabulary: usize, card: &Card, placement: &Placement, options: &Options) -> Needs {
    // For what the driver and the allocator's pools hold beyond the tensors.
    let slack = if card.backend == Backend::Cpu { 0 } else { 128 << 20 };
    let step = 2 * options.step_tokens * ledger.widest + 4 * options.sequences * vocabulary;
    let (page, max_pages) = Cache::measure(placement, &ledger.attention);
    let workspace = (step * size_of::<f32>() + slack) as u64;
    Needs {
        weights: ledger.bytes as u64,
        looked_up: ledger.looked_up as u64,
        workspace,
        page: page as u64,
        max_pages,
        sequences: options.sequences,
    }
}

fn plan_context(checkpoint: &Checkpoint, needs: &Needs, card: &Card, options: &Options) -> Result<usize> {
    let trained =
        checkpoint.config().get("max_position_embeddings")?.map_or(ASSUMED_LENGTH, NonZeroUsize::get);
    if let Some(context) = options.context.filter(|&context| context > trained) {
        log::warn!(
            "a context of {context} is longer than the {trained} tokens that this model was trained for"
        );
    }
    let cap = options.gpu_memory.filter(|_| card.backend != Backend::Cpu);
    needs.context(
        options.context,
        trained,
        card.free_memory().min(cap.unwrap_or(u64::MAX)),
        &card.to_string(),
    )
}
