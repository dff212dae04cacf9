//! The spill files across `fork`.

use super::Spiller;
use crate::heap::map::{MAP, SEALED};
use crate::os::{Span, fatal, memory};
use crate::space::{Extent, State};

impl Spiller<'_> {
    /// Seals what has been handed out since the last fork, and punches out what is idle there.
    ///
    /// # Safety
    /// This thread has frozen the heap.
    pub(in crate::heap) unsafe fn seal_spill_files(&self) {
        if !self.spill.has_files() {
            return;
        }
        self.spill.pager.wait_for_unmapping();
        let mut count = 0;
        while let Some(file) = self.spill.with_space(|space| space.files.all().get(count).copied()) {
            count += 1;
            let span = Span::between(file.sealed_to, file.top);
            if span.is_empty() {
                continue;
            }
            // SAFETY: it starts where the last seal ended.
            let is_sealed = unsafe { file.disk.seal(span) }.is_ok();
            MAP.set_owner(span, SEALED);
            self.spill.with_space(|space| {
                space.is_unsealed |= !is_sealed;
                space.files.at(span.start).sealed_to = span.end;
                space.forget_released(span);
            });
        }
        while let Some((file, span)) = self.spill.with_space(|space| {
            let idle @ Extent { span, .. } = space.open.longest(State::Idle).next()?;
            space.open.take(idle, span);
            space.put_released(span);
            Some((*space.files.at(span.start), span))
        }) {
            // SAFETY: it is free on both sides of this fork, and was not sealed at any earlier one.
            let _ = unsafe { file.disk.punch(span.inner(memory::page_size())) };
        }
    }

    /// Keeps only the sealed parts of the parent's files. The child's own blocks go to new ones.
    ///
    /// # Safety
    /// The caller is the only thread of a forked child.
    pub(in crate::heap) unsafe fn inherit_spill_files(&self) {
        // SAFETY: the caller's promise.
        unsafe { self.spill.pager.restart_in_child() };
        if !self.spill.has_files() {
            return;
        }
        if self.spill.space.lock().is_unsealed {
            fatal(format_args!("the kernel refused to give a forked child its own copy of the spilled memory"));
        }
        self.spill.with_space(|space| {
            while let Some(waiting) = { space.waiting.longest(State::Idle).next() } {
                space.waiting.take(waiting, waiting.span);
                space.put_released(waiting.span);
            }
            space.forget_released(Span { start: 0, end: usize::MAX });
        });
        let next = |space: &mut super::Space| space.files.all().iter().position(|file| !file.is_inherited);
        while let Some((index, mut file)) =
            self.spill.with_space(|space| next(space).map(|index| (index, space.files.all()[index])))
        {
            // SAFETY: all that was handed out is sealed, and the rest has left the extents.
            unsafe { file.disk.close(file.sealed_to) };
            file.is_inherited = true;
            self.spill.with_space(|space| space.files.all_mut()[index] = file);
        }
    }
}
