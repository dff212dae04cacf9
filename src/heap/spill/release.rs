//! Taking back spilled spans, and giving their disk space back.

use super::Spiller;
use super::files::File;
use super::runs::runs;
use super::space::Space;
use crate::heap::map::{FORMER, MAP};
use crate::heap::policy;
use crate::os::backing::CHUNK;
use crate::os::spill::pages;
use crate::os::{Span, memory};
use crate::space::{State, Sweep};

impl Spiller<'_> {
    /// Takes back `part` of a block or slab, which with `is_whole` is all that was left of it. `leave` runs under the lock.
    ///
    /// # Safety
    /// Rule 1 (one owner): the part is the caller's, and holds nothing.
    #[inline(never)]
    pub(in crate::heap) unsafe fn free_spilled(&self, part: Span, is_whole: bool, leave: &dyn Fn(&mut Space)) {
        // SAFETY: the caller's promise.
        let is_ordinary = unsafe { self.make_ordinary(part) };
        if MAP.is_sealed(part.start) {
            // SAFETY: the caller's promise.
            unsafe { pages::unmap(part) };
        }
        // The rest of a block takes a record that was not kept for it.
        let has_record = is_whole || self.add_spill_records().is_some();
        let idle = self.spill.with_space(|space| {
            space.spans_out -= usize::from(is_whole);
            if has_record {
                leave(space);
                if is_ordinary { space.put_idle(part, self.upkeep().now()) } else { space.retire(part) }
            }
            space.open.bytes(State::Idle)
        });
        let mut excess = idle.saturating_sub(policy::kept_in_files(self.limit.level().limit)).min(part.len() + CHUNK);
        while excess >= CHUNK {
            excess = excess.saturating_sub(self.punch_idle(0).unwrap_or(excess));
        }
    }

    /// Makes one step of giving back the space that has been unused for `age` ticks. False if there is none, or it is stuck.
    #[inline(never)]
    pub(in crate::heap) fn release_spilled(&self, sweep: &mut Sweep) -> bool {
        let may_go_on =
            self.spill.has_files() && !self.spill.space.is_frozen_here() && self.add_spill_records().is_some();
        may_go_on
            && (self.punch_idle(sweep.age).is_some() || self.punch_waiting(sweep) || self.close_unused_file().is_some())
    }

    /// Inside `fork` it cannot be told whose the files are.
    fn detach(&self, choose: impl FnOnce(&mut Space) -> Option<(File, Span)>) -> Option<(File, Span)> {
        if self.spill.space.is_frozen_here() { None } else { self.spill.with_space(choose) }
    }

    fn finish_punch(&self, span: Span, is_punched: bool) -> Option<usize> {
        self.spill.with_space(|space| {
            space.spans_out -= 1;
            if is_punched { space.put_released(span) } else { space.put_idle(span, self.upkeep().now()) }
        });
        is_punched.then_some(span.len())
    }

    fn punch_idle(&self, age: u8) -> Option<usize> {
        let (file, span) = self.detach(|space| space.detach_idle(self.upkeep().now(), age))?;
        // SAFETY: the span was free before any fork that has sealed it since, so it is free in each child too.
        let is_punched = unsafe {
            // In case the program has mapped anonymous pages over a block, which have to read as zero too.
            pages::unmap(span);
            file.disk.punch(span).is_ok()
        };
        self.finish_punch(span, is_punched)
    }

    /// Returns whether the sweep goes on.
    fn punch_waiting(&self, sweep: &mut Sweep) -> bool {
        if sweep.is_done() || !self.waits_for_children() {
            return false;
        }
        let unneeded = self.spill.exclusively(|| {
            let living = self.spill.children.living();
            self.detach(|space| space.detach_waiting(sweep, &living))
        });
        unneeded.is_none_or(|(file, span)| {
            // SAFETY: no child has it, and it is free in those that are forked from now on.
            self.finish_punch(span, unsafe { file.disk.punch(span.inner(memory::page_size())) }.is_ok()).is_some()
        })
    }

    #[inline(never)]
    fn close_unused_file(&self) -> Option<()> {
        self.each_file().any(|file| file.held == 0).then(|| self.end_if_data_is_lost())?;
        self.spill.exclusively(|| {
            let mut file = self
                .spill
                .with_space(|space| space.files.pop_unused().inspect(|file| space.forget_released(file.disk.span)))?;
            runs(file.used()).for_each(|run| run.change(u8::MAX, 0));
            MAP.set_owner(file.used(), FORMER);
            // SAFETY: rule 1 (one owner). The file holds nothing, and has left the table.
            unsafe {
                MAP.forget(file.used());
                (!file.is_inherited).then(|| file.disk.close_unsealed(file.sealed_to));
                file.disk.close();
            }
            Some(())
        })
    }

    /// Whether disk space is waiting for children to end, which no call to the heap tells of.
    pub(in crate::heap) fn waits_for_children(&self) -> bool {
        self.spill.has_files() && self.spill.with_space(|space| space.waiting.bytes(State::Idle) > 0)
    }
}
