//! Making a block longer or shorter.
//!
//! A block that grows is charged only the pages that it adds. It grows in place if it can, else it is copied to a new
//! block, and if the budget cannot hold both it is moved a step at a time.

use super::queue::Grant;
use super::state::State;
use super::{Engine, MakeWaker, Ticket, UNLIMITED};
use crate::error::{Error, ErrorKind};
use crate::os::Span;
use crate::pool::source::Style;
use crate::space::GRANULE;
use crate::sync::Relaxed;
#[cfg(native)]
use crate::sync::plain::AtomicU64;

const LONGEST_EIGHTFOLD_STEP: usize = 2 << 20;

/// A block that is to hold `len` bytes, more than it does.
#[derive(Clone, Copy)]
pub(in crate::pool) struct Resize {
    pub(in crate::pool) block: Span,
    pub(in crate::pool) len: usize,
    /// How many bytes at its start have to survive a move.
    pub(in crate::pool) kept: usize,
    /// Whether it is a worker's, for which each request is a round trip.
    pub(in crate::pool) is_remote: bool,
}

impl Resize {
    /// Copies the kept bytes that lie at `offsets`, from the block at `from` to the one at `to`.
    ///
    /// # Safety
    /// The caller holds both blocks, and both are committed at those offsets.
    pub(super) unsafe fn copy(&self, offsets: Span, from: Span, to: Span) {
        let offsets = offsets.overlap(Span::at(0, self.kept.min(self.block.len())));
        let [from, to] = [from, to].map(|block| block.as_ptr::<u8>().wrapping_add(offsets.start));
        // SAFETY: the caller's promise, and two blocks never overlap.
        unsafe { to.copy_from_nonoverlapping(from, offsets.len()) };
    }
}

impl State {
    /// The length of the spare for a block that grows to `size` bytes: up to half of the block, so that many small
    /// steps take linear time, and up to half of the room, so that other writers get one too.
    ///
    /// A worker's block gets more, to save round trips: a short one grows eightfold, and a long one doubles.
    fn spare_len(&self, Resize { block, is_remote, .. }: Resize, size: usize) -> usize {
        let step =
            if is_remote { (7 * block.len()).min(LONGEST_EIGHTFOLD_STEP).max(block.len()) } else { block.len() / 2 };
        let wanted = (block.len() + step).saturating_sub(size).min(self.stock.pages.room() / 2);
        if size < GRANULE || !self.queue.is_empty() {
            0
        } else {
            wanted / self.stock.pages.cost(1) * self.stock.pages.cost(1)
        }
    }
}

impl Engine {
    /// Tries to lengthen a block, and returns the block that replaces it. It waits like [`Self::attempt`].
    ///
    /// # Safety
    /// The caller holds the block, which this engine has handed out, and uses what is returned in its place.
    pub(in crate::pool) unsafe fn attempt_resize(
        &self,
        ticket: &mut Ticket,
        resize: Resize,
        waker: MakeWaker<'_>,
    ) -> Result<Option<Span>, Error> {
        let mut size = self.size_for(resize.len)?;
        if resize.is_remote && size < GRANULE {
            // A slab's block has no spare. Skipping most of their sizes saves round trips, and is charged the same page.
            size = if size <= GRANULE / 4 { GRANULE / 4 } else { GRANULE };
        }
        self.collect_finished(false);
        match self.update(|state| state.request_growth(ticket, resize.block, size, waker)) {
            None => Ok(None),
            Some(Grant::Block(longer)) => Ok(Some(longer)),
            Some(Grant::Promise(cost)) => self.lengthen(resize, size, cost).map(Some),
            Some(Grant::Deadlock) => {
                let (held, len, budget) = (resize.block.len(), resize.len, self.config.budget);
                let message = format_args!(
                    "a buffer cannot grow from {held} to {len} bytes: the budget of {budget} bytes is held by buffers \
                     that are all waiting to grow"
                );
                Err(Error::new(ErrorKind::OverBudget, message))
            }
        }
    }

    /// Turns a promise of `cost` bytes into a longer block.
    fn lengthen(&self, resize: Resize, size: usize, cost: usize) -> Result<Span, Error> {
        let result = self.try_lengthen(resize, size, cost, true).or_else(|_| {
            self.trim();
            self.try_lengthen(resize, size, cost, false)
        });
        self.update(|state| {
            state.cancel_promise(if result.is_ok() { 0 } else { cost });
            let whole = result.map_err(|error| state.explain(error, size))?;
            // Without a budget nobody needs the spare back, and the block can fill it without the lock.
            if self.config.budget == UNLIMITED || whole.len() == size {
                return Ok(whole);
            }
            self.may_have_spares.store(true, Relaxed);
            Ok(state.stock.split_off_spare(whole, size))
        })
    }

    /// Returns the block together with its spare. After a failure the promise still stands.
    fn try_lengthen(&self, resize: Resize, size: usize, cost: usize, wants_spare: bool) -> Result<Span, Error> {
        let block = resize.block;
        let mut source_guard = self.source.lock();
        let source = source_guard.as_deref_mut().expect("a block keeps the engine from ending");
        loop {
            let mut state = self.state.lock();
            state.stock.drop_spare_of(block);
            let spare = if wants_spare { state.spare_len(resize, size) } else { 0 };
            let pages = &mut state.stock.pages;
            pages.promised -= cost;

            let spares = core::iter::successors(Some(spare), |&len| (len > 0).then_some(len / 2 / GRANULE * GRANULE));
            let mut tails = spares.map(|spare| Span::between(block.end, block.start + size + spare));
            if let Some(growth) =
                (block.len() >= GRANULE).then(|| tails.find_map(|tail| pages.plan_tail(tail))).flatten()
            {
                drop(state);
                return self.carry_out(source, growth, cost, |state, tail| {
                    let whole = Span { end: tail.end, ..block };
                    state.stock.pages.regroup(&[block, tail], &[whole]);
                    whole
                });
            }

            // A segment goes only whole and a small block has no page of its own, so they pass the budget meanwhile.
            let can_go_in_steps = self.traits.style != Style::Segmented && !block.inner(self.traits.page).is_empty();
            let whole_cost = pages.cost(size + spare);
            if pages.has_room_for(whole_cost) || !can_go_in_steps {
                pages.promised += whole_cost;
                drop(state);
                let placed = self.place(source, size + spare);
                drop(source_guard);
                let whole = placed.inspect_err(|_| {
                    let pages = &mut self.state.lock().stock.pages;
                    pages.promised = pages.promised - whole_cost + cost;
                })?;
                // SAFETY: rule 1 (one holder). The caller holds one block, and nobody has the other yet.
                unsafe { resize.copy(Span::at(0, block.len()), block, whole) };
                self.state.lock().stock.put(block);
                return Ok(whole);
            }

            if let Some(relocation) = pages.plan_relocation(block, size + spare) {
                drop(state);
                return self.relocate(source, resize, relocation, cost);
            }
            pages.promised += cost;
            let addresses = pages.addresses_for_relocation(size + spare);
            drop(state);
            self.add_region(source, addresses)?;
        }
    }

    /// Lets a worker grow `block` into its spare through `word`. Returns the length of the spare, which may be 0.
    #[cfg(native)]
    pub(in crate::pool) fn lend_spare(&self, block: Span, word: impl AsRef<AtomicU64> + Send + 'static) -> usize {
        self.state.lock().stock.lend_spare(block, Box::new(word)).map_or(0, Span::len)
    }

    /// Undoes [`Self::lend_spare`], and returns the block as the worker has it now. It comes before any other change to
    /// a worker's block.
    #[cfg(native)]
    pub(in crate::pool) fn recall_spare(&self, block: Span) -> Span {
        self.state.lock().stock.recall_spare(block)
    }

    /// Takes back the spare and the end of a block that need hold only `len` bytes, and returns what is left.
    ///
    /// # Safety
    /// The caller holds `block`, which this engine has handed out, and uses only what is returned.
    pub(in crate::pool) unsafe fn shorten(&self, block: Span, len: usize) -> Span {
        let kept = shortened(block, len);
        let tail = Span { start: kept.end, ..block };
        if !tail.is_empty() || self.may_have_spares.load(Relaxed) {
            self.update(|state| {
                state.note_activity();
                state.stock.drop_spare_of(block);
                self.may_have_spares.store(state.stock.has_spares(), Relaxed);
                if !tail.is_empty() {
                    state.stock.pages.regroup(&[block], &[kept, tail]);
                    state.stock.pages.put(tail);
                }
            });
        }
        kept
    }
}

/// What is left of `block` when it need hold only `len` bytes.
pub(in crate::pool) fn shortened(block: Span, len: usize) -> Span {
    Span::at(block.start, len.clamp(1, block.len().max(1)).next_multiple_of(GRANULE).min(block.len()))
}
