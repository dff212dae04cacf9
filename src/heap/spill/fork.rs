//! The spill files across `fork`.

use super::Spiller;
use super::runs::{View, runs};
use crate::heap::map::{MAP, SEALED};
use crate::limit::Notice;
use crate::os::raw::read_numbers;
use crate::os::spill::waiters;
use crate::os::{self, Errno, Span, fatal, memory, thread};
use crate::space::{Extent, State};
use crate::sync::Relaxed;
use core::ffi::c_int;
use core::time::Duration;

/// How often the waiters are looked for after a change of mappings. A look misses a thread that is just entering its call.
const LOOKS_FOR_WAITERS: u8 = 4;
/// From this version, Linux refuses to pin a shared file's pages for long.
const REFUSES_PINS_FROM: [u32; 2] = [6, 5];
/// A thread that has not found the files' table free in so many milliseconds holds it itself, below a signal's handler.
const WAITS_FOR_TABLE: usize = 5000;

fn pinned_kib() -> usize {
    read_numbers(c"/proc/self/status", ["VmPin:"])[0].unwrap_or(0)
}

impl Spiller<'_> {
    /// # Safety
    /// This thread has frozen the space and the changes.
    pub(in crate::heap) unsafe fn prepare_fork(&self) {
        if self.spill.has_files() {
            // SAFETY: the caller's promise.
            self.spill.children.expect(unsafe { self.seal() });
        }
    }

    /// Gives the child of `call` its own copy of the spilled memory, as the handlers of `fork` would. Signals' handlers may
    /// fork like this, so it takes none of the heap's other locks. `call` returns 0 in the child, or does not return there.
    pub(in crate::heap) fn fork_without_handlers(&self, call: &dyn Fn() -> (isize, Errno)) -> (isize, Errno) {
        let space = &self.spill.space;
        let is_free = |_| space.try_lock().map(drop).ok_or_else(|| thread::nap(Duration::from_millis(1))).is_ok();
        if space.is_frozen_here() || !(0..WAITS_FOR_TABLE).any(is_free) {
            fatal(format_args!("_Fork or clone was called inside malloc or fork, where it cannot copy spilled memory"));
        }
        let outcome = thread::without_signals(|| {
            self.spill.changes.freeze();
            space.freeze();
            // SAFETY: this thread has just frozen both locks. Where the call returns 0, it is the child's only thread.
            unsafe {
                self.prepare_fork();
                let outcome = call();
                if outcome.0 as c_int == 0 {
                    self.leave_fork_as_child()
                } else {
                    self.thaw_both()
                }
                outcome
            }
        });
        self.wake_waiters();
        outcome
    }

    /// # Safety
    /// The caller is the child of a call in [`Self::fork_without_handlers`], which has not returned.
    pub(in crate::heap) unsafe fn leave_fork_as_child(&self) {
        // SAFETY: the caller's promise.
        unsafe {
            self.thaw_both();
            self.inherit_spill_files();
            self.limit.restart();
        }
    }

    /// # Safety
    /// This thread has frozen the space and the changes.
    unsafe fn thaw_both(&self) {
        // SAFETY: the caller's promise.
        unsafe {
            self.spill.space.thaw();
            self.spill.changes.thaw();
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
            self.check_pins();
        }
        fork
    }

    /// Follows a change from a shared view to another mapping.
    pub(super) fn wake_waiters_from_now(&self) {
        self.spill.looks_for_waiters.store(LOOKS_FOR_WAITERS, Relaxed);
        if self.look_for_waiters() == Err(libc::EACCES) {
            fatal(format_args!(
                "fork, mlock or madvise on spilled memory could leave another thread waiting for ever, since this process \
                 may not read /proc/self/task/*/syscall. After a change of user, prctl(PR_SET_DUMPABLE, 1) allows it."
            ));
        }
    }

    /// Wakes the threads that may still wait on a file's page, so that they wait again on the one that has taken its place.
    pub(in crate::heap) fn wake_waiters(&self) {
        let _ = self.look_for_waiters();
    }

    fn look_for_waiters(&self) -> Result<(), Errno> {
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
        if left == 0 {
            return Ok(());
        }
        let looked = self.spill.exclusively(|| waiters::for_each(wake));
        if matches!(looked, Ok(()) | Err(libc::EACCES)) {
            let _ = self.spill.looks_for_waiters.compare_exchange(left, left - 1, Relaxed, Relaxed);
        }
        looked
    }

    /// Before the first file is made. What is pinned by then is no spilled page.
    pub(super) fn note_earlier_pins(&self) {
        self.spill.earlier_pins.store(pinned_kib(), Relaxed);
    }

    /// A device goes on using the file's page, while the program's writes go to a copy from now on.
    #[inline(never)]
    fn check_pins(&self) {
        if memory::kernel_version().is_none_or(|version| version >= REFUSES_PINS_FROM) {
            return;
        }
        // io_uring counts its pins too, but refused files' pages even then.
        if os::exists(c"/dev/infiniband") && pinned_kib() > self.spill.earlier_pins.load(Relaxed) {
            fatal(format_args!(
                "memory was registered for RDMA after spilling began, and before Linux 6.5 the device could use stale pages \
                 after this fork or mlockall. Register memory before the job nears its limit."
            ));
        }
        // NVIDIA's driver does not count its pins, and most programs that use it register no block of the heap.
        if os::exists(c"/dev/nvidiactl") && self.limit.gauge().is_first(Notice::Pinned) {
            os::report(format_args!(
                "warning: before Linux 6.5 cudaHostRegister can pin spilled pages, and after this fork the GPU would use \
                 stale ones. Take such memory from a pool or from cudaHostAlloc."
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
