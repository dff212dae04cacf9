//! Setting the heap's memory limit and its spill folder, from the environment or from Rust.

use super::{HEAP, changes, first_use};
use crate::os;
use crate::os::spill::{self, Folder, Reason};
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
/// The files leave a fifth of the disk free, unless `MILLPOND_SPILL_LIMIT` bounds them. It fails, with the cause, for a folder
/// that is missing, unwritable or itself in memory.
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
    settings::load_settings();
    let folder = try_folder(folder.as_ref())?;
    warn_of(folder);
    use_folder(folder, true);
    Ok(())
}

/// Fails as [`spill_to`] does, and otherwise prints any warning about the folder.
pub fn check_spill_folder(folder: &Path) -> io::Result<()> {
    try_folder(folder).map(warn_of)
}

fn try_folder(path: &Path) -> io::Result<Folder> {
    let tried = Folder::new(path.as_os_str().as_bytes()).and_then(|folder| match spill::try_folder(folder) {
        // These may pass, and the heap says so when it meets them.
        Ok(()) | Err(libc::ENOSPC | libc::EDQUOT | libc::EFBIG) => Ok(folder),
        Err(why) => Err(why),
    });
    let kind = |why| io::Error::from_raw_os_error(why).kind();
    tried.map_err(|why| io::Error::new(kind(why), format!("cannot spill to {path:?}: {}", Reason(why))))
}

fn warn_of(folder: Folder) {
    folder.warning().inspect(|warning| os::report(format_args!("warning: {folder} {warning}")));
}

fn use_folder(folder: Folder, is_tried: bool) {
    first_use::announce();
    changes::listen_for_spilling();
    HEAP.store.spill_to(folder, is_tried);
    HEAP.store.limit().pressure.expire();
}

/// For the constructor. `millpond run` has tried the folder, and given any warning. A trial would slow every short program.
pub(super) fn apply_settings() {
    settings::with_spill_folder(|path| match Folder::new(path) {
        Ok(folder) => {
            let is_tried = settings::job_board().is_some();
            (!is_tried).then(|| warn_of(folder));
            use_folder(folder, is_tried);
        }
        Err(why) => {
            let path = path[..path.len().min(200)].escape_ascii();
            os::report(format_args!("MILLPOND_SPILL=\"{path}\" is refused, and nothing will spill: {}", Reason(why)));
        }
    });
    if first_use::has_happened() {
        HEAP.store.limit().pressure.expire();
    }
}
