//! Taking back spilled spans, and giving their disk space back.

use super::Spiller;
use super::files::File;
use super::space::Space;
use crate::heap::map::{FORMER, MAP};
use crate::heap::policy;
use crate::os::backing::CHUNK;
use crate::os::{Span, memory, spill};
use crate::space::State;

impl Spiller<'_> {
    /// Takes back `part` of a block or slab, which with `is_whole` is all that was left of it. `leave` runs under the lock.
    ///
    /// # Safety
    /// Rule 1 (one owner): the part is the caller's, and holds nothing.
    #[inline(never)]
    pub(in crate::heap) unsafe fn free_spilled(&self, part: Span, is_whole: bool, leave: &dyn Fn(&mut Space)) {
        if MAP.is_sealed(part.start) {
            // SAFETY: the caller's promise.
            unsafe { spill::unmap_pages(part) };
        }
        // The rest of a block takes a record that was not kept for it.
        let has_record = is_whole || self.add_spill_records().is_some();
        let idle = self.spill.with_space(|space| {
            space.spans_out -= usize::from(is_whole);
            if has_record {
                leave(space);
                space.put_idle(part, self.upkeep().now());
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
    pub(in crate::heap) fn release_spilled(&self, age: u8) -> bool {
        self.spill.has_files()
            && self.add_spill_records().is_some()
            && (self.punch_idle(age).is_some() || self.punch_waiting().is_some() || self.close_unused_file().is_some())
    }

    /// Inside `fork` it cannot be told whose the files are.
    fn detach(&self, choose: impl FnOnce(&mut Space) -> Option<(File, Span)>) -> Option<(File, Span)> {
        if self.limit.pages.is_frozen_here() { None } else { self.spill.with_space(choose) }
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
            spill::unmap_pages(span);
            file.disk.punch(span).is_ok()
        };
        self.finish_punch(span, is_punched)
    }

    fn punch_waiting(&self) -> Option<usize> {
        let (file, span) = self.detach(Space::detach_waiting)?;
        // SAFETY: a child that needs the span was forked before it was freed, and so before this look at the children.
        let is_punched =
            spill::children::are_all_gone() && unsafe { file.disk.punch(span.inner(memory::page_size())) }.is_ok();
        self.finish_punch(span, is_punched)
    }

    fn close_unused_file(&self) -> Option<()> {
        let (mut file, used) = self.detach(|space| {
            let file = space.files.pop_unused()?;
            space.forget_released(file.disk.span);
            Some((file, file.used()))
        })?;
        self.spill.pager.wait_for_unmapping();
        MAP.set_owner(used, FORMER);
        // SAFETY: rule 1 (one owner). The file holds nothing, and has left the table.
        unsafe {
            MAP.forget(used);
            if !file.is_inherited {
                file.disk.close(file.sealed_to);
            }
            memory::unmap(file.disk.span);
        }
        Some(())
    }

    /// Whether disk space is waiting for children to end, which no call to the heap tells of.
    pub(in crate::heap) fn waits_for_children(&self) -> bool {
        self.spill.has_files() && self.spill.with_space(|space| space.waiting.bytes(State::Idle) > 0)
    }
}
