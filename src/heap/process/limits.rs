//! Setting the heap's memory limit and its spill folder, from the environment or from Rust.

use super::{HEAP, first_use};
use crate::os::backing::CHUNK;
use crate::os::spill::{Folder, Reason, SpillFile};
use crate::os::{self, Errno};
use crate::settings;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// States a memory limit for this process, as `MILLPOND_MEMORY_LIMIT` does. 0 takes it back.
///
/// Near the limit, [`Millpond`](crate::Millpond) and the pools keep fewer idle pages, and the heap spills if
/// [`spill_to`] has been called. Nothing is refused or killed. A cgroup's limit counts without this call.
pub fn set_memory_limit(bytes: usize) {
    settings::set_memory_limit(bytes);
    HEAP.store.limit().pressure.expire();
}

/// Lets [`Millpond`](crate::Millpond) put new blocks on unnamed files in `folder` when the process nears its memory
/// limit, as `MILLPOND_SPILL` does. That writes the program's data to a disk.
///
/// It fails, with the cause, for a folder that is missing, unwritable or itself in memory.
///
/// ```no_run
/// #[global_allocator]
/// static ALLOCATOR: millpond::Millpond = millpond::Millpond;
///
/// millpond::set_memory_limit(8 << 30);
/// millpond::spill_to("/scratch")?;
/// # Ok::<(), std::io::Error>(())
/// ```
pub fn spill_to(folder: impl AsRef<Path>) -> io::Result<()> {
    let folder = try_folder(folder.as_ref())?;
    warn_of(folder);
    use_folder(folder);
    Ok(())
}

/// Fails as [`spill_to`] does, and otherwise prints any warning about the folder.
pub fn check_spill_folder(folder: &Path) -> io::Result<()> {
    try_folder(folder).map(warn_of)
}

/// Makes a file there, and reserves and frees a chunk of it.
fn try_folder(path: &Path) -> io::Result<Folder> {
    let tried = Folder::new(path.as_os_str().as_bytes()).and_then(|folder| match try_file(folder) {
        // These may pass, and the heap says so when it meets them.
        Ok(()) | Err(libc::ENOSPC | libc::EDQUOT | libc::EFBIG) => Ok(folder),
        Err(why) => Err(why),
    });
    let kind = |why| io::Error::from_raw_os_error(why).kind();
    tried.map_err(|why| io::Error::new(kind(why), format!("cannot spill to {path:?}: {}", Reason(why))))
}

fn try_file(folder: Folder) -> Result<(), Errno> {
    (SpillFile::size_limit()? >= CHUNK).then_some(()).ok_or(libc::EFBIG)?;
    let mut file = SpillFile::create(folder, CHUNK)?;
    // SAFETY: nobody else has seen the file.
    let result = file.reserve(file.span).and_then(|()| unsafe { file.punch(file.span) });
    // SAFETY: as above.
    unsafe { file.close(file.span.start) };
    result
}

fn warn_of(folder: Folder) {
    folder.warning().inspect(|warning| os::report(format_args!("warning: {folder} {warning}")));
}

fn use_folder(folder: Folder) {
    first_use::announce();
    HEAP.store.spill_to(folder);
    HEAP.store.limit().pressure.expire();
}

/// For the constructor. `millpond run` has given any warning already.
pub(super) fn apply_settings() {
    settings::with_spill_folder(|path| match Folder::new(path) {
        Ok(folder) if settings::job_board().is_some() => use_folder(folder),
        Ok(folder) => [warn_of, use_folder].into_iter().for_each(|step| step(folder)),
        Err(why) => {
            let path = path[..path.len().min(200)].escape_ascii();
            os::report(format_args!("MILLPOND_SPILL=\"{path}\" is refused, and nothing will spill: {}", Reason(why)));
        }
    });
    if first_use::has_happened() {
        HEAP.store.limit().pressure.expire();
    }
}
