//! Experts, which files stack in several ways, as a matrix each: `experts.7.up_proj.weight`.

use crate::stored::Tensors;
use crate::{Config, MAX_EXPERTS, Result};

/// In all layers. It bounds what a header of overlapping tensors can make us allocate.
const MAX_MATRICES: usize = 1 << 19;

/// Each kind of stack, and the matrices that it holds for each expert.
const STACKS: [(&str, &[&str]); 4] = [
    ("gate_up_proj", &["gate_proj", "up_proj"]),
    ("gate_proj", &["gate_proj"]),
    ("up_proj", &["up_proj"]),
    ("down_proj", &["down_proj"]),
];

/// The tensors with each stack taken apart, and the stacks, which a model may also take whole.
pub(crate) fn unstack(tensors: Tensors, config: &Config) -> Result<(Tensors, Tensors)> {
    let (stacks, mut tensors): (Tensors, Tensors) =
        tensors.into_iter().partition(|(name, _)| stack_parts(name).is_some());
    for (name, stack) in &stacks {
        let (prefix, matrices) = stack_parts(name).expect("the stacks were chosen so");
        let (experts, rows) = match stack.info.shape[..] {
            [experts @ 1..=MAX_EXPERTS, rows, _] if rows.is_multiple_of(matrices.len()) => (experts, rows),
            ref shape => {
                return Err(
                    config.error(format!("{name}, {shape:?}, is no stack of 1 to {MAX_EXPERTS} experts"))
                );
            }
        };
        if tensors.len() > MAX_MATRICES {
            return Err(config.error(format!("the experts have more than {MAX_MATRICES} matrices")));
        }
        for index in 0..experts * matrices.len() {
            let (expert, matrix) = (index / matrices.len(), matrices[index % matrices.len()]);
            let name = format!("{prefix}.experts.{expert}.{matrix}.weight");
            if tensors.insert(name.clone(), stack.matrix(index, rows / matrices.len())).is_some() {
                return Err(config.error(format!("two tensors stand for {name}")));
            }
        }
    }
    Ok((tensors, stacks))
}

fn stack_parts(name: &str) -> Option<(&str, &'static [&'static str])> {
    let (prefix, kind) = name.trim_end_matches(".weight").rsplit_once(".experts.")?;
    Some((prefix, STACKS.iter().find(|stack| stack.0 == kind)?.1))
}

/// What [`place_in_stack`] calls the stack of each matrix in this one.
pub(crate) fn kinds_in_stack(name: &str) -> Vec<String> {
    let (prefix, matrices) = stack_parts(name).unwrap_or_default();
    matrices.iter().map(|matrix| format!("{prefix}.experts.{matrix}.weight")).collect()
}

/// The name of the stack that an expert's matrix belongs to, and its place there.
pub(crate) fn place_in_stack(name: &str) -> Option<(String, usize)> {
    let (prefix, rest) = name.rsplit_once(".experts.")?;
    let (number, matrix) = rest.split_once('.')?;
    Some((format!("{prefix}.experts.{matrix}"), number.parse().ok()?))
}
