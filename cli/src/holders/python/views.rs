//! How much of its memory an array or a tensor shows.

use super::objects::{Kind, Object, Objects};

/// The bytes of an element, by PyTorch's number for its type.
const TENSOR_ELEMENTS: [u64; 16] = [1, 1, 2, 4, 8, 2, 4, 8, 4, 8, 16, 1, 1, 1, 4, 2];
/// A `TensorImpl` keeps up to this many sizes and strides in itself.
const INLINE_DIMENSIONS: u64 = 5;

/// One of the views of a block.
pub struct View {
    pub bytes: u64,
    /// How many references its base has. Other views may show the rest.
    pub sharers: u64,
}

impl Objects<'_> {
    fn product(&self, first: u64, count: u64) -> Option<u64> {
        (0..count).try_fold(1u64, |product, index| product.checked_mul(self.memory.field(first, 8 * index)))
    }

    fn array_view(&self, array: u64) -> Option<View> {
        let field = |offset| self.memory.field(array, offset);
        let (dimensions, base, dtype) = (self.memory.half(array + 24), self.at(field(48))?, field(56));
        // NumPy 1 has two integers, the size and the alignment, where NumPy 2 has flags.
        let old = self.memory.field(dtype, 32);
        let element = if old >> 32 != 0 { old & 0xffff_ffff } else { self.memory.field(dtype, 40) };
        let bytes = self.product(field(32), u64::from(dimensions).min(64))?.checked_mul(element)?;
        Some(View { bytes, sharers: self.references(base.address).into() })
    }

    /// The offsets differ between releases, so the sizes are found by their product, which follows the strides and an offset.
    fn tensor_view(&self, implementation: u64, storage: u64) -> Option<View> {
        (4..16).map(|word| implementation + 8 * word).find_map(|count_at| {
            let count = Some(self.memory.word(count_at)).filter(|count| (1..=INLINE_DIMENSIONS).contains(count))?;
            let elements_at = count_at + 8 * (2 * INLINE_DIMENSIONS + 2);
            let elements =
                self.product(count_at + 8, count).filter(|&all| all > 0 && all == self.memory.word(elements_at))?;
            let element = TENSOR_ELEMENTS.get(usize::from(self.memory.word(elements_at + 8) as u16))?;
            Some(View { bytes: elements.checked_mul(*element)?, sharers: self.memory.half(storage + 8).into() })
        })
    }

    /// `below` are the blocks on the way from the object to its data, which is the last.
    pub fn view(&self, object: &Object, below: &[u64]) -> Option<View> {
        match (object.class.kind, below) {
            (Kind::Array, _) => self.array_view(object.address),
            (Kind::Tensor, &[implementation, storage, _]) => self.tensor_view(implementation, storage),
            _ => None,
        }
    }
}
