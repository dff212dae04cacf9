//! The spill files across `fork`.

use super::Spiller;
use super::runs::{View, runs};
use crate::heap::map::{MAP, SEALED};
use crate::limit::Notice;
use crate::os::raw::read_numbers;
use crate::os::spill::waiters;
use crate::os::{self, Span, fatal, memory};
use crate::space::{Extent, State};
use crate::sync::Relaxed;

/// How often the waiters are looked for after a change of mappings. A look misses a thread that is just entering its call.
const LOOKS_FOR_WAITERS: u8 = 4;
/// From this version, Linux refuses to pin a shared file's pages for long.
const REFUSES_PINS_FROM: [u32; 2] = [6, 5];

impl Spiller<'_> {
    /// # Safety
    /// This thread has frozen the heap.
    pub(in crate::heap) unsafe fn prepare_fork(&self) {
        if self.spill.has_files() {
            // SAFETY: the caller's promise.
            self.spill.children.expect(unsafe { self.seal() });
        }
    }

    /// Returns the number of the fork that it counts as.
    ///
    /// # Safety
    /// The caller runs exclusively.
    pub(super) unsafe fn seal_without_a_fork(&self) -> u32 {
        let was_frozen = self.spill.space.is_frozen_here();
        (!was_frozen).then(|| self.spill.space.freeze());
        // SAFETY: the caller's promise, and this thread has frozen the space.
        unsafe { (self.seal(), (!was_frozen).then(|| self.spill.space.thaw())).0 }
    }

    /// Seals what has been handed out since the last fork, and punches out what is idle there. Returns the fork's number.
    ///
    /// # Safety
    /// This thread runs exclusively, and has frozen the space.
    unsafe fn seal(&self) -> u32 {
        let (fork, mut has_sealed) = (self.spill.with_space(|space| space.count_fork()), false);
        for file in self.each_file().filter(|file| file.sealed_to < file.top) {
            let (span, mut is_sealed) = (Span::between(file.sealed_to, file.top), true);
            for run in runs(span) {
                // SAFETY: it starts where the last seal ended.
                unsafe {
                    match run.view {
                        View::Private | View::Replaced => file.disk.skip_seal(run.span),
                        _ => is_sealed &= file.disk.seal(run.span, run.traits).is_ok(),
                    }
                }
            }
            MAP.set_owner(span, SEALED);
            MAP.note_fork(span, false, fork);
            self.spill.with_space(|space| {
                space.is_unsealed |= !is_sealed;
                space.files.at(span.start).sealed_to = span.end;
                space.forget_released(span);
            });
            has_sealed = true;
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
        if has_sealed {
            self.wake_waiters_from_now();
            self.warn_of_pins();
        }
        fork
    }

    /// Follows a change from a shared view to another mapping.
    pub(super) fn wake_waiters_from_now(&self) {
        self.spill.looks_for_waiters.store(LOOKS_FOR_WAITERS, Relaxed);
        self.wake_waiters();
    }

    /// Wakes the threads that may still wait on a file's page, so that they wait again on the one that has taken its place.
    pub(in crate::heap) fn wake_waiters(&self) {
        let wake = &mut |address| {
            let is_moved = runs(Span::at(address, 1)).any(|run| matches!(run.view, View::Private | View::Replaced));
            let file = is_moved.then(|| self.file_at(address)).filter(|file| !file.is_inherited);
            if file.is_some_and(|file| file.disk.wake_shared_waiters(address) == Err(libc::EINVAL)) {
                fatal(format_args!(
                    "a thread waits in FUTEX_LOCK_PI on spilled memory, which fork and mlock cannot allow for"
                ));
            }
        };
        let left = self.spill.looks_for_waiters.load(Relaxed);
        match (left > 0).then(|| self.spill.exclusively(|| waiters::for_each(wake))) {
            Some(Ok(())) => _ = self.spill.looks_for_waiters.compare_exchange(left, left - 1, Relaxed, Relaxed),
            Some(Err(libc::EACCES)) if self.limit.gauge().is_first(Notice::HiddenWaiters) => os::report(format_args!(
                "warning: this process may not read /proc/self/task/*/syscall, so a thread that waited on a shared futex \
                 in spilled memory may miss its wake-up"
            )),
            _ => {}
        }
    }

    #[inline(never)]
    fn warn_of_pins(&self) {
        // NVIDIA's driver does not count its pins.
        let may_be_pinned =
            || read_numbers(c"/proc/self/status", ["VmPin:"]) > [Some(0)] || os::exists(c"/dev/nvidiactl");
        let is_old = memory::kernel_version().is_some_and(|version| version < REFUSES_PINS_FROM);
        if is_old && may_be_pinned() && self.limit.gauge().is_first(Notice::Pinned) {
            os::report(format_args!(
                "warning: before Linux 6.5 a device can pin spilled pages, and after this fork it would use stale ones. \
                 Take memory for RDMA, io_uring or cudaHostRegister from a pool or from mmap."
            ));
        }
    }

    /// Keeps only the sealed parts of the parent's files. The child's own blocks go to new ones.
    ///
    /// # Safety
    /// The caller is the only thread of a forked child.
    pub(in crate::heap) unsafe fn inherit_spill_files(&self) {
        // SAFETY: the caller's promise.
        unsafe { self.spill.pager.restart_in_child() };
        self.spill.children.forget();
        self.spill.looks_for_waiters.store(0, Relaxed);
        self.spill.locks_new_memory.store(false, Relaxed);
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
        for (index, mut file) in self.each_file().enumerate().filter(|(_, file)| !file.is_inherited) {
            // SAFETY: all that was handed out is sealed, and the rest has left the extents.
            unsafe { file.disk.close_unsealed(file.sealed_to) };
            file.is_inherited = true;
            self.spill.with_space(|space| space.files.all_mut()[index] = file);
        }
    }
}
