//! Ending a job whose spill files have lost data. The kernel drops a page that it could not write, and reads junk later.

use super::Spiller;
use crate::limit::{JobBoard, Notice};
use crate::os::spill::{Folder, Reason, failure};
use crate::os::{self, Errno, thread};
use crate::sync::{Relaxed, plain::Published};
use core::ffi::c_char;
use core::time::Duration;

/// The files are asked for errors no more often than this, and by a helper that sleeps just as often.
pub(in crate::heap) const CHECK_PERIOD_MS: u64 = 450;
/// How long a process that ends waits for the table of files. It may have been interrupted while it held that itself.
const WAITS_FOR_FILES: usize = 200;
const WAIT: Duration = Duration::from_millis(1);

/// For the signal's handler.
static FOLDER: Published<c_char> = Published::new();
static JOB: Published<JobBoard> = Published::new();

fn job() -> Option<&'static JobBoard> {
    // SAFETY: it is null, or a board that is never unmapped.
    unsafe { JOB.get().as_ref() }
}

#[cold]
#[inline(never)]
fn end(why: Errno) -> ! {
    failure::note(why);
    // SAFETY: it is null, or came from a folder.
    let folder = unsafe { Folder::from_ptr(FOLDER.get()) };
    if let Some(folder) = folder.filter(|_| job().is_none_or(|job| job.is_first(Notice::LostData))) {
        let why = Reason(why);
        os::report(format_args!(
            "a read or write of spilled memory in {folder} failed: {why}. Its data is lost, so the job ends."
        ));
    }
    failure::exit()
}

fn on_bus_error(address: usize) {
    if super::runs::runs(os::Span::at(address, 1)).any(|run| run.is_on_file()) {
        end(libc::EFAULT);
    }
}

impl Spiller<'_> {
    /// Before a file is made in `folder`.
    pub(super) fn expect_failures(&self, folder: Folder) {
        FOLDER.set(folder.as_ptr());
        self.limit.gauge().job.layout().inspect(|&board| JOB.set(core::ptr::from_ref(board).cast_mut()));
        failure::catch_bus_errors(on_bus_error);
    }

    /// What is due a few times a second while there are files.
    #[inline]
    pub(in crate::heap) fn look_after_files(&self) {
        let now = || self.upkeep().clock.now_ns();
        if self.spill.has_files() && now() >= self.spill.check_at_ns.load(Relaxed) {
            self.end_if_data_is_lost();
            self.wake_waiters();
            self.report_disk();
            self.spill.check_at_ns.store(now() + CHECK_PERIOD_MS * 1_000_000, Relaxed);
        }
    }

    /// Ends the process if a write to the job's files has failed. A signal's handler may call it.
    #[inline(never)]
    pub(in crate::heap) fn end_if_data_is_lost(&self) {
        let space = &self.spill.space;
        let try_file = |index: usize| {
            let space = if space.is_frozen_here() { Some(space.lock()) } else { space.try_lock() };
            let file = space.map(|space| space.files.all().get(index).copied());
            file.ok_or_else(|| thread::nap(WAIT)).ok()
        };
        let files = (0..).map_while(|index| (0..WAITS_FOR_FILES).find_map(|_| try_file(index))?);
        let own = files.filter_map(|file| file.disk.take_write_error()).next();
        let others = || job().is_some_and(JobBoard::has_lost_data).then_some(libc::EIO);
        own.or_else(failure::noted).or_else(others).inspect(|&why| end(why));
    }
}
