//! What a model's modules put out in `transformers`, as `examples/save_activations.py` records it.

use std::path::Path;

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use crate::file::ModelFile;
use crate::{DType, Error, RawTensor, Result};

#[derive(Debug)]
pub struct Activations {
    pub input_ids: Vec<u32>,
    /// Each module's name and its output, f32 `[tokens, width]`, in the order in which they finished.
    pub outputs: Vec<(String, RawTensor)>,
}

impl Activations {
    pub fn read(path: &Path) -> Result<Self> {
        let bytes = ModelFile::open(path)?.map_all()?;
        let (header, _) = crate::safetensors::header(path, &bytes)?;
        let file = SafeTensors::deserialize(&bytes).map_err(|error| Error::damaged(path, error))?;
        let lacks =
            |what: &str| Error::file(path, format!("lacks {what}\n  make it with save_activations.py"));

        let input_ids = file.tensor("input_ids").ok().and_then(|ids| token_ids(&ids));
        let input_ids = input_ids.ok_or_else(|| lacks("`input_ids`, a list of token ids in I32 or I64"))?;
        let order: Option<Vec<String>> =
            header.metadata().as_ref().and_then(|keys| serde_json::from_str(keys.get("order")?).ok());
        let order = order.ok_or_else(|| lacks("`order`, a list of the modules, in its metadata"))?;
        let has_a_row_per_token =
            |view: &TensorView| matches!(*view.shape(), [rows, _] if rows == input_ids.len());
        let output = |name: String| match file.tensor(&name) {
            Ok(view) if view.dtype() == Dtype::F32 && has_a_row_per_token(&view) => {
                Ok((name, RawTensor::new(DType::F32, view.shape().into(), view.data().into())))
            }
            _ => Err(lacks(&format!("`{name}` as an F32 matrix of {} rows", input_ids.len()))),
        };
        let outputs = order.into_iter().map(output).collect::<Result<_>>()?;
        Ok(Self { input_ids, outputs })
    }
}

fn token_ids(view: &TensorView) -> Option<Vec<u32>> {
    let ids: Option<Vec<u32>> = match view.dtype() {
        Dtype::I32 => {
            view.data().as_chunks().0.iter().map(|id| i32::from_le_bytes(*id).try_into().ok()).collect()
        }
        Dtype::I64 => {
            view.data().as_chunks().0.iter().map(|id| i64::from_le_bytes(*id).try_into().ok()).collect()
        }
        _ => None,
    };
    ids.filter(|ids| !ids.is_empty())
}
