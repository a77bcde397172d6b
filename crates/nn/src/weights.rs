//! A checkpoint's tensors, on their way to a device.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fmt::Display;

use burn::tensor::{Device, Tensor, TensorData};
use portfire_formats::{Checkpoint, Config, DType, RawTensor};

use crate::ops::Matrix;
use crate::placement::Runs;
use crate::{AttentionShape, Error, Placement, Result};

/// What building a model took from its checkpoint, and so what the model needs to run.
#[derive(Debug, Default)]
pub struct Ledger {
    pub used: BTreeSet<String>,
    /// On the device.
    pub bytes: usize,
    /// Of those, tables of embeddings that no product reads.
    pub looked_up: usize,
    /// The most values that a token has going into and out of any one matrix, the vocabulary's aside.
    pub widest: usize,
    /// Each attention layer, in the order of the cache.
    pub attention: Vec<AttentionShape>,
    /// Tensors that `--quant` could not apply to.
    pub unquantized: usize,
}

/// The tensors under one prefix of their Hugging Face names, whichever format holds them.
#[derive(Clone)]
pub struct Weights<'a> {
    prefix: String,
    checkpoint: &'a Checkpoint,
    placement: &'a Placement,
    quant: Option<DType>,
    ledger: &'a RefCell<Ledger>,
    /// Told the bytes placed so far. With none, nothing is placed: the model is only being measured.
    progress: Option<&'a dyn Fn(usize)>,
}

impl Ledger {
    /// Builds a model with no weights in it, to learn its needs before anything is loaded.
    pub fn measure<M>(
        checkpoint: &Checkpoint,
        placement: &Placement,
        quant: Option<DType>,
        build: impl FnOnce(&Weights) -> Result<M>,
    ) -> Result<(Self, M)> {
        let ledger = RefCell::default();
        let model = build(&Weights {
            prefix: String::new(),
            checkpoint,
            placement,
            quant,
            ledger: &ledger,
            progress: None,
        })?;
        Ok((ledger.into_inner(), model))
    }

    /// Builds the model that was measured.
    pub fn load<M>(
        checkpoint: &Checkpoint,
        placement: &Placement,
        quant: Option<DType>,
        build: impl FnOnce(&Weights) -> Result<M>,
        progress: &dyn Fn(usize),
    ) -> Result<M> {
        let (ledger, progress) = (&RefCell::default(), Some(progress));
        build(&Weights { prefix: String::new(), checkpoint, placement, quant, ledger, progress })
    }
}

impl<'a> Weights<'a> {
    pub fn config(&self) -> &'a Config {
        self.checkpoint.config()
    }

    /// The tensors whose names go on with `name`.
    pub fn at(&self, name: impl Display) -> Self {
        Self { prefix: format!("{}{name}.", self.prefix), ..self.clone() }
    }

    pub fn contains(&self, name: &str) -> bool {
        self.checkpoint.info(&self.full_name(name)).is_some()
    }

    /// A tensor as f32, for Burn's own operations.
    pub fn tensor<const D: usize>(&self, name: &str, shape: [usize; D]) -> Result<Tensor<D>> {
        let values = self.values(name, &shape)?;
        Ok(self.place(values, shape))
    }

    pub(crate) fn values(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        let name = self.full_name(name);
        self.claim(&name, shape)?;
        Ok(self.checkpoint.tensor(&name)?.to_f32())
    }

    pub(crate) fn place<const D: usize>(&self, values: Vec<f32>, shape: [usize; D]) -> Tensor<D> {
        self.ledger.borrow_mut().bytes += size_of_val(&values[..]);
        let device = if self.progress.is_some() { self.placement.device.clone() } else { Device::flex() };
        Tensor::from_data(TensorData::new(values, shape), &device)
    }

    /// The named tensors, each with its number of rows, stacked and left in their blocks.
    pub(crate) fn matrix(&self, parts: &[(String, usize)], columns: usize) -> Result<Matrix> {
        let mut tensors = Vec::new();
        for (name, rows) in parts {
            let name = self.full_name(name);
            let dtype = self.resident_type(self.claim(&name, &[*rows, columns])?, columns);
            self.ledger.borrow_mut().bytes += Matrix::bytes(self.placement, dtype, *rows, columns);
            if self.progress.is_some() {
                tensors.push(self.read(name, dtype)?);
            }
        }
        let Some(progress) = self.progress else { return Ok(Matrix::Measured) };
        let matrix = Matrix::new(self.placement, &tensors);
        progress(self.ledger.borrow().bytes);
        Ok(matrix)
    }

    /// A matrix whose rows are looked up. With tied embeddings, the output layer reads all of it too.
    pub(crate) fn table(&self, rows: usize, columns: usize) -> Result<Matrix> {
        let before = self.ledger.borrow().bytes;
        let table = self.matrix(&[("weight".into(), rows)], columns)?;
        if self.config().get("tie_word_embeddings")? != Some(true) {
            let mut ledger = self.ledger.borrow_mut();
            ledger.looked_up += ledger.bytes - before;
        }
        Ok(table)
    }

    /// Notes that a token has `values` in flight at once.
    pub(crate) fn note_width(&self, values: usize) {
        let mut ledger = self.ledger.borrow_mut();
        ledger.widest = ledger.widest.max(values);
    }

    /// Reserves a layer of the cache, and gives its number.
    pub(crate) fn cache_layer(&self, shape: AttentionShape) -> usize {
        let layers = &mut self.ledger.borrow_mut().attention;
        layers.push(shape);
        layers.len() - 1
    }

    pub(crate) fn placement(&self) -> &'a Placement {
        self.placement
    }

    fn full_name(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    fn claim(&self, name: &str, shape: &[usize]) -> Result<DType> {
        let info = self.checkpoint.info(name).ok_or_else(|| Error::Missing(name.into()))?;
        if info.shape != shape {
            return Err(Error::Shape {
                name: name.into(),
                found: info.shape.clone(),
                expected: shape.into(),
            });
        }
        if shape.contains(&0) {
            return Err(Error::Setting(format!("tensor `{name}` is empty: its shape is {shape:?}")));
        }
        self.ledger.borrow_mut().used.insert(name.into());
        Ok(info.dtype)
    }

    fn resident_type(&self, stored: DType, columns: usize) -> DType {
        match self.quant {
            Some(quant) if columns.is_multiple_of(quant.block_len()) => return quant,
            Some(_) => self.ledger.borrow_mut().unquantized += 1,
            None => {}
        }
        // bf16 is not portable to Vulkan, and matrix cores take f16.
        let is_on_card = !matches!(self.placement.runs, Runs::Plain | Runs::Cpu);
        if is_on_card && !stored.is_quantized() { DType::F16 } else { stored }
    }

    fn read(&self, name: String, dtype: DType) -> Result<RawTensor> {
        let tensor = self.checkpoint.tensor(&name)?;
        if tensor.dtype() == dtype {
            return Ok(tensor);
        }
        tensor.convert(dtype).map_err(|cause| Error::Tensor { name, cause })
    }
}
