//! Making the program's own calls on spilled pages mean what they mean on anonymous ones.

use super::Spiller;
use super::runs::{Run, View, runs};
use crate::heap::map::MAP;
use crate::os::backing::CHUNK;
use crate::os::spill::{Reason, Traits, pages};
use crate::os::{Errno, Span, fatal, memory};
use crate::sync::Relaxed;
use core::ffi::c_int;

const MADV_DONTNEED_LOCKED: c_int = 24;
const MADV_COLLAPSE: c_int = 25;
const MADV_GUARD_REMOVE: c_int = 103;
/// A shorter part of a private view is cleared by writing, which adds no mapping.
const REPLACED_FROM: usize = 64 << 10;

#[derive(Clone, Copy)]
pub(in crate::heap) enum Change {
    Protect(c_int),
    Advise(c_int),
    /// Says whether the call brings every page in.
    Lock(bool),
    /// A mapping is put over the pages.
    Replace,
    /// Only anonymous memory can keep it, as with a protection key.
    Other(&'static str),
}

/// The program's call, for all of its span or a part.
pub(in crate::heap) type Call<'a> = &'a dyn Fn(Span) -> Result<usize, Errno>;

#[cold]
fn cannot_follow(name: &str, why: Errno) -> ! {
    fatal(format_args!("{name} cannot be carried out on spilled memory: {}", Reason(why)))
}

/// # Safety
/// The program may make the call that needs it.
unsafe fn make_anonymous(run: Run, keeps_contents: bool, name: &str) {
    // SAFETY: the caller's promise.
    unsafe { pages::make_anonymous(run.span, run.traits, keeps_contents) }
        .unwrap_or_else(|why| cannot_follow(name, why));
    run.change(0, Traits::REPLACED);
}

impl Spiller<'_> {
    #[inline]
    pub(in crate::heap) fn has_any_of(&self, span: Span) -> bool {
        self.spill.has_files() && span.pieces(CHUNK).any(|piece| MAP.is_spilled(piece.start))
    }

    /// Makes the call, and whatever else it takes. `span` is whole pages.
    ///
    /// # Safety
    /// The program may make that call.
    #[inline(never)]
    pub(in crate::heap) unsafe fn follow(&self, span: Span, change: Change, call: Call) -> Result<usize, Errno> {
        let noting = |mask, bits| call(span).inspect(|_| runs(span).for_each(|run| run.change(mask, bits)));
        // SAFETY: the caller's promise, in each case.
        self.spill.exclusively(|| unsafe {
            match change {
                Change::Protect(protection) => noting(Traits::PROTECTION, Traits::protection_bits(protection)),
                Change::Replace => noting(u8::MAX, Traits::REPLACED),
                Change::Lock(brings_in) => self.lock(span, brings_in, call),
                Change::Advise(libc::MADV_DONTDUMP) => noting(0, Traits::UNDUMPED),
                Change::Advise(libc::MADV_DODUMP) => noting(Traits::UNDUMPED, 0),
                Change::Advise(libc::MADV_DOFORK) => noting(Traits::UNFORKED, 0),
                Change::Advise(libc::MADV_DONTFORK) => {
                    // RDMA asks for it before it pins pages, and a pin must not be on the file's.
                    self.make_private(span, "madvise(MADV_DONTFORK)");
                    noting(0, Traits::UNFORKED)
                }
                Change::Advise(advice) => self.advise(span, advice, call),
                Change::Other(name) => self.on_anonymous_pages(span, name, call),
            }
        })
    }

    /// # Safety
    /// As for [`Self::follow`].
    unsafe fn advise(&self, span: Span, advice: c_int, call: Call) -> Result<usize, Errno> {
        match advice {
            libc::MADV_DONTNEED | MADV_DONTNEED_LOCKED => {
                // SAFETY: the program gives up the contents.
                call(span).inspect(|_| runs(span).filter(Run::is_on_file).for_each(|run| unsafe { self.clear(run) }))
            }
            // These are hints, which would be refused or would only add mappings.
            libc::MADV_FREE
            | libc::MADV_NORMAL
            | libc::MADV_RANDOM
            | libc::MADV_SEQUENTIAL
            | libc::MADV_HUGEPAGE
            | libc::MADV_NOHUGEPAGE
            | libc::MADV_MERGEABLE
            | libc::MADV_UNMERGEABLE => runs(span).filter(|run| !run.is_on_file()).try_fold(0, |_, run| call(run.span)),
            libc::MADV_REMOVE if runs(span).any(|run| run.is_on_file()) => Err(libc::EINVAL),
            libc::MADV_WILLNEED
            | libc::MADV_KEEPONFORK
            | libc::MADV_COLD
            | libc::MADV_PAGEOUT
            | libc::MADV_POPULATE_READ
            | libc::MADV_POPULATE_WRITE
            | MADV_COLLAPSE
            | MADV_GUARD_REMOVE => call(span),
            // SAFETY: the caller's promise.
            _ if pages::is_advice(advice) => unsafe { self.on_anonymous_pages(span, "this kind of madvise", call) },
            _ => call(span),
        }
    }

    /// # Safety
    /// As for [`Self::follow`].
    unsafe fn on_anonymous_pages(&self, span: Span, name: &str, call: Call) -> Result<usize, Errno> {
        // SAFETY: the caller's promise.
        runs(span).filter(Run::is_on_file).for_each(|run| unsafe { make_anonymous(run, true, name) });
        self.wake_waiters_from_now();
        call(span)
    }

    /// # Safety
    /// The program has given up the run's contents.
    unsafe fn clear(&self, run: Run) {
        // SAFETY: the caller's promise. No other process has a shared view's pages.
        unsafe {
            if run.view == View::Shared && self.file_at(run.span.start).disk.punch(run.span).is_ok() {
            } else if run.span.len() < REPLACED_FROM && pages::copy_on_write(run.span) {
                run.span.as_ptr::<u8>().write_bytes(0, run.span.len());
            } else {
                make_anonymous(run, false, "madvise(MADV_DONTNEED)");
            }
        }
    }

    /// From now on, writes to the span go to RAM.
    ///
    /// # Safety
    /// As for [`Self::follow`].
    unsafe fn make_private(&self, span: Span, name: &str) {
        let mut was_shared = false;
        for run in runs(span).filter(Run::is_on_file) {
            was_shared |= run.view == View::Shared;
            // SAFETY: the caller's promise.
            unsafe {
                if run.view == View::Private
                    || self.file_at(run.span.start).disk.make_private(run.span, run.traits).is_ok()
                {
                    run.change(0, Traits::PRIVATE);
                } else {
                    make_anonymous(run, true, name);
                }
            }
        }
        if was_shared {
            self.wake_waiters_from_now();
        }
    }

    /// # Safety
    /// As for [`Self::follow`].
    unsafe fn lock(&self, span: Span, brings_in: bool, call: Call) -> Result<usize, Errno> {
        // SAFETY: the caller's promise.
        unsafe { self.make_private(span, "mlock") };
        let result = call(span)?;
        let own = runs(span).filter(|run| brings_in && !run.is_sealed && run.view == View::Private);
        // SAFETY: no fork has shared those runs.
        own.for_each(|run| unsafe { self.take_off_the_disk(run.span) });
        Ok(result)
    }

    /// # Safety
    /// The span is mapped privately, and no other process has it.
    unsafe fn take_off_the_disk(&self, span: Span) {
        for copied in span.pieces(CHUNK).filter(|&piece| pages::copy_on_write(piece)) {
            // SAFETY: the caller's promise, and a hole spares the anonymous copies.
            let _ = unsafe { self.file_at(span.start).disk.punch(copied) };
        }
    }

    /// For `mlockall` with these flags, and with 0 for `munlockall`. Nothing spills while new memory is to be locked.
    #[inline(never)]
    pub(in crate::heap) fn lock_all(
        &self,
        flags: c_int,
        call: &dyn Fn() -> Result<usize, Errno>,
    ) -> Result<usize, Errno> {
        let lock = || {
            // SAFETY: no other call changes a mapping meanwhile, and no child is made.
            let fork = unsafe { self.seal_without_a_fork() };
            let own = || self.each_file().filter(|file| !file.is_inherited);
            own().for_each(|file| file.disk.hide(file.sealed_to));
            let result = call();
            own().for_each(|file| file.disk.reveal(file.sealed_to));
            let sealed = own().flat_map(|file| Span { end: file.sealed_to, ..file.disk.span }.pieces(CHUNK));
            let is_brought_in = result.is_ok() && flags & libc::MCL_ONFAULT == 0;
            for chunk in sealed.filter(|chunk| is_brought_in && MAP.forks(chunk.start)[0] == fork) {
                // SAFETY: they have just been sealed.
                runs(chunk).filter(Run::is_on_file).for_each(|run| unsafe { self.take_off_the_disk(run.span) });
            }
            result
        };
        let is_current = self.spill.has_files() && flags & libc::MCL_CURRENT != 0;
        let result = if is_current { self.spill.exclusively(lock) } else { call() };
        result.inspect(|_| self.spill.locks_new_memory.store(flags & libc::MCL_FUTURE != 0, Relaxed))
    }

    /// Undoes what the program's calls have done to a part that it frees. False if the kernel has refused some of that.
    ///
    /// # Safety
    /// Rule 1 (one owner): the part is the caller's, and holds nothing.
    #[inline]
    pub(super) unsafe fn make_ordinary(&self, part: Span) -> bool {
        let changed = || runs(part.inner(memory::page_size())).filter(|run| run.traits != Traits::default());
        // SAFETY: the caller's promise.
        let restore = |run: Run| unsafe {
            if !run.is_sealed && self.file_at(run.span.start).disk.make_shared(run.span).is_ok() {
                run.change(u8::MAX, 0);
            } else if pages::make_anonymous(run.span, Traits::default(), false).is_ok() {
                pages::unlock(run.span);
                run.change(u8::MAX, Traits::REPLACED);
            } else {
                return false;
            }
            true
        };
        changed().next().is_none() || self.spill.exclusively(|| changed().all(restore))
    }
}
