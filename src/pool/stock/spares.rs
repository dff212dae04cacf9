//! Pages that are set aside behind a block that has grown, so that it can go on growing without a move.
//!
//! A spare is in use as far as the pages know, but no buffer holds it. The pool takes it back as soon as a request
//! needs the room, so a writer never keeps more of the budget from others than it has asked for.

use super::Stock;
use super::index::ByAddress;
use crate::os::Span;
use crate::space::GRANULE;

#[derive(Default)]
pub(super) struct Spares {
    /// Each spare's length and the tick of its last use, by its start, which is the end of its block.
    by_start: ByAddress<(usize, u32)>,
    bytes: usize,
}

impl Stock {
    pub(in crate::pool) fn spare_bytes(&self) -> usize {
        self.spares.bytes
    }

    /// Splits `whole`, which is in use, into a block of `size` bytes and its spare. Returns the block.
    pub(in crate::pool) fn split_off_spare(&mut self, whole: Span, size: usize) -> Span {
        let block = Span::at(whole.start, size);
        let spare = Span { start: block.end, ..whole };
        if !spare.is_empty() {
            self.pages.regroup(&[whole], &[block, spare]);
            self.spares.by_start.insert(spare.start, (spare.len(), self.pages.now));
            self.spares.bytes += spare.len();
        }
        block
    }

    fn remove_spare(&mut self, start: usize) -> Option<Span> {
        let (len, _) = self.spares.by_start.remove(&start)?;
        self.spares.bytes -= len;
        Some(Span::at(start, len))
    }

    /// Lengthens `block` to `size` bytes if its spare is long enough.
    pub(in crate::pool) fn grow_into_spare(&mut self, block: Span, size: usize) -> Option<Span> {
        let &(len, _) = self.spares.by_start.get(&block.end)?;
        (block.len() >= GRANULE && block.len() + len >= size).then_some(())?;
        let spare = self.remove_spare(block.end)?;
        let whole = Span { end: spare.end, ..block };
        self.pages.regroup(&[block, spare], &[whole]);
        Some(self.split_off_spare(whole, size))
    }

    pub(in crate::pool) fn drop_spare_of(&mut self, block: Span) {
        if self.spares.bytes > 0
            && let Some(spare) = self.remove_spare(block.end)
        {
            self.pages.put(spare);
        }
    }

    /// Takes back the far half of every spare. False if there was none.
    pub(in crate::pool) fn halve_spares(&mut self) -> bool {
        self.cut_spares(|len, _| len / 2 / GRANULE * GRANULE)
    }

    /// Takes back the spares that have not been used for `age` ticks. False if there was none.
    pub(in crate::pool) fn drop_spares(&mut self, age: u32) -> bool {
        self.cut_spares(|len, unused_for| if unused_for >= age { 0 } else { len })
    }

    fn cut_spares(&mut self, kept_len: impl Fn(usize, u32) -> usize) -> bool {
        let (Self { pages, spares, .. }, mut freed) = (self, 0);
        spares.by_start.retain(|&start, (len, used_at)| {
            let spare = Span::at(start, *len);
            let kept = Span::at(start, kept_len(*len, pages.now.wrapping_sub(*used_at)));
            if kept != spare {
                let rest = Span { start: kept.end, ..spare };
                pages.regroup(&[spare], &[kept, rest]);
                pages.put(rest);
                freed += rest.len();
                *len = kept.len();
            }
            !kept.is_empty()
        });
        spares.bytes -= freed;
        freed > 0
    }
}
