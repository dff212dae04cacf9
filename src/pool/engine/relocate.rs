//! Moving a block a step at a time, when the budget cannot hold it twice.

use super::grow::release_all;
use super::{Engine, Resize};
use crate::error::Error;
use crate::os::{Span, fatal};
use crate::pool::source::{Refusal, Source};
use crate::pool::stock::{Release, Relocation};
use core::time::Duration;

/// How often, and after what pause, a failed move asks again for pages that it has just released.
const RECOMMIT_TRIES: u32 = 500;
const RECOMMIT_PAUSE: Duration = Duration::from_millis(10);

impl Engine {
    /// Has the source follow a plan for a move in steps. A failure makes the promise of `cost` again.
    pub(super) fn relocate(
        &self,
        source: &mut dyn Source,
        resize: Resize,
        mut plan: Relocation,
        cost: usize,
    ) -> Result<Span, Error> {
        // SAFETY: rule 3 (free pages). A plan's spans are out of the extents.
        unsafe { release_all(source, &mut plan.evicted) };
        // SAFETY: the plan is for this block, which our caller holds.
        let (outcome, releases) = unsafe { move_in_steps(source, resize, &plan) };
        let (mut state, new) = (self.state.lock(), plan.new);
        state.note_activity();
        self.note_commit(&mut state, plan.new_pages, &[], outcome.is_ok() && source.commits_zeros());
        if outcome.is_ok() {
            state.misses += 1;
            state.stock.pages.finish_relocation(plan, releases);
        } else {
            state.stock.pages.undo_relocation(plan, releases);
            state.stock.pages.promised += cost;
        }
        outcome.map(|()| new)
    }
}

/// Commits the new pages, copies to them and releases the old ones, in turn. After a refusal it moves back what it has
/// moved. Returns the pages that the block has left, with what became of them.
///
/// # Safety
/// The caller holds the block that `plan` is for.
unsafe fn move_in_steps(
    source: &mut dyn Source,
    resize: Resize,
    plan: &Relocation,
) -> (Result<(), Error>, Vec<Release>) {
    let Relocation { old, old_pages, new, new_pages, step, .. } = *plan;
    let page = source.traits().page;
    let offsets = |piece: Span| Span::at(piece.start - new.start, piece.len());
    // The old pages whose last byte is copied with this piece.
    let left_with = |piece: Span| {
        let [start, end] = [piece.start, piece.end].map(|at| (old.start + (at - new.start)) / page * page);
        Span::between(start, end).overlap(old_pages)
    };
    // SAFETY: rule 3 (free pages). Each span that is released here has been copied, and is the caller's.
    let release = |source: &mut dyn Source, span| Release { span, is_done: unsafe { source.try_release(span) } };

    let (pieces, mut releases) = (new_pages.pieces(step).collect::<Vec<_>>(), Vec::new());
    for (index, &piece) in pieces.iter().enumerate() {
        // SAFETY: rule 3 (free pages). The new pages are out of the extents.
        let Err(Refusal { error, is_lost }) = (unsafe { source.commit(piece, &[]) }) else {
            // SAFETY: the piece is committed, and no old page at its offsets has been released.
            unsafe { resize.copy(offsets(piece), old, new) };
            releases.extend(Some(left_with(piece)).filter(|span| !span.is_empty()).map(|span| release(source, span)));
            continue;
        };
        let untouched = Span { start: if is_lost { piece.end } else { piece.start }, ..new_pages };
        let mut undone = Vec::from_iter((!untouched.is_empty()).then_some(Release { span: untouched, is_done: true }));
        for &piece in pieces[..index].iter().rev() {
            if releases.pop_if(|last| last.span == left_with(piece)).is_some_and(|last| last.is_done) {
                // SAFETY: rule 3 (free pages). These pages of the caller's block were released above.
                unsafe { recommit(source, left_with(piece)) };
            }
            // SAFETY: every old page from this piece's offsets on is committed again.
            unsafe { resize.copy(offsets(piece), new, old) };
            undone.push(release(source, piece));
        }
        return (Err(error), undone);
    }
    (Ok(()), releases)
}

/// Commits pages again that a buffer cannot do without.
///
/// # Safety
/// Rule 3 (free pages).
unsafe fn recommit(source: &mut dyn Source, span: Span) {
    for _ in 0..RECOMMIT_TRIES {
        // SAFETY: the caller's promise.
        if unsafe { source.commit(span, &[]) }.is_ok() {
            return;
        }
        std::thread::sleep(RECOMMIT_PAUSE);
    }
    fatal(format_args!("no memory to finish moving a pool's buffer, or to move it back"));
}
