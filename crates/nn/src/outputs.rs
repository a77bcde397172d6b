//! Which of a stored layer's outputs a product takes.

use std::ops::Range;

use portfire_formats::RawTensor;

/// All of a layer's outputs, given as their number, or the same part of each of its heads.
#[derive(Clone, Debug)]
pub struct Outputs {
    heads: usize,
    head_width: usize,
    taken: Range<usize>,
}

impl From<usize> for Outputs {
    fn from(count: usize) -> Self {
        Self { heads: 1, head_width: count, taken: 0..count }
    }
}

impl Outputs {
    /// The parts of a layer in which each of `heads` has these `widths`, end to end.
    pub fn parts<const N: usize>(heads: usize, widths: [usize; N]) -> [Self; N] {
        let start = |part: usize| widths[..part].iter().sum();
        std::array::from_fn(|part| Self { heads, head_width: start(N), taken: start(part)..start(part + 1) })
    }

    pub(crate) fn stored(&self) -> usize {
        self.heads * self.head_width
    }

    pub(crate) fn count(&self) -> usize {
        self.heads * self.taken.len()
    }

    pub(crate) fn is_whole(&self) -> bool {
        self.taken.len() == self.head_width
    }

    /// `items` has as many for each stored output.
    pub(crate) fn pick<T: Copy>(&self, items: &[T]) -> Vec<T> {
        let each = items.len() / self.stored();
        let heads = items.chunks(self.head_width * each);
        heads.map(|head| &head[self.taken.start * each..self.taken.end * each]).collect::<Vec<_>>().concat()
    }

    pub(crate) fn rows_of(&self, tensor: RawTensor) -> RawTensor {
        if self.is_whole() {
            return tensor;
        }
        RawTensor::new(tensor.dtype(), vec![self.count(), tensor.columns()], self.pick(tensor.bytes()))
    }
}
