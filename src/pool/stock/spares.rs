//! Pages that are set aside behind a block that has grown, so that it can go on growing without a move.
//!
//! A spare is in use as far as the pages know, but no buffer holds it. The pool takes it back as soon as a request
//! needs the room, so a writer never keeps more of the budget from others than it has asked for.
//!
//! The spare of a worker's block is *lent*: the worker claims it through a [`SpareWord`]. The claimed part stays in the
//! spare here, and counts as live, until the worker next calls about that block.

use super::index::ByAddress;
use super::{SpareWord, Stock};
use crate::os::Span;
use crate::space::GRANULE;
use crate::sync::plain::AtomicU64;

#[derive(Default)]
pub(super) struct Spares {
    /// Each spare's length and the tick of its last use, by its start, which is the end of its block.
    by_start: ByAddress<(usize, u32)>,
    /// The words of those that are lent, by the same starts.
    lent: ByAddress<Box<dyn AsRef<AtomicU64> + Send>>,
    bytes: usize,
}

impl Stock {
    /// Without those that workers have claimed.
    pub(in crate::pool) fn spare_bytes(&self) -> usize {
        let Spares { by_start, lent, bytes } = &self.spares;
        bytes - lent.iter().map(|(start, word)| SpareWord((**word).as_ref()).claimed(by_start[start].0)).sum::<usize>()
    }

    pub(in crate::pool) fn has_spares(&self) -> bool {
        self.spares.bytes > 0
    }

    /// Lets a worker claim the spare of its `block`, if there is one, and returns that spare.
    #[cfg(native)]
    pub(in crate::pool) fn lend_spare(&mut self, block: Span, word: Box<dyn AsRef<AtomicU64> + Send>) -> Option<Span> {
        let &(len, _) = self.spares.by_start.get(&block.end)?;
        SpareWord((*word).as_ref()).open(len);
        self.spares.lent.insert(block.end, word);
        Some(Span::at(block.end, len))
    }

    /// Ends the lending of a block's spare, and returns the block together with what was claimed.
    #[cfg(native)]
    pub(in crate::pool) fn recall_spare(&mut self, block: Span) -> Span {
        let Some(word) = self.spares.lent.remove(&block.end) else { return block };
        let claimed = SpareWord((*word).as_ref()).cut(self.spares.by_start[&block.end].0, |_| 0);
        self.grow_into_spare(block, block.len() + claimed).expect("the spare holds what was claimed")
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
        self.spares.lent.remove(&start);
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
            let keep = |unclaimed| kept_len(unclaimed, pages.now.wrapping_sub(*used_at));
            let word = spares.lent.get(&start).map(|word| SpareWord((**word).as_ref()));
            let kept = Span::at(start, word.map_or_else(|| keep(*len), |word| word.cut(*len, keep)));
            if kept != spare {
                let rest = Span { start: kept.end, ..spare };
                pages.regroup(&[spare], &[kept, rest]);
                pages.put(rest);
                freed += rest.len();
                *len = kept.len();
            }
            if kept.is_empty() {
                spares.lent.remove(&start);
            }
            !kept.is_empty()
        });
        spares.bytes -= freed;
        freed > 0
    }
}
