//! The recordings of recent runs. A run holds a lock on its file while it lasts.

use crate::folders;
use anyhow::Result;
use std::cmp::Reverse;
use std::fs::{self, File, TryLockError};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

/// What is kept of the runs that have ended, besides the one that starts.
const MAX_RUNS: usize = 20;
const MAX_BYTES: u64 = 64 << 20;
const FOLDER: &str = "runs";

/// The names sort by when their runs began. The latest comes first.
fn runs(cache: &Path) -> Vec<PathBuf> {
    let folder = cache.join(FOLDER);
    let entries = folders::check_own(cache)
        .and_then(|()| folders::check_own(&folder))
        .ok()
        .and_then(|()| fs::read_dir(folder).ok());
    let files =
        entries.into_iter().flatten().flatten().filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_file()));
    let is_run = |path: &PathBuf| path.extension().is_some_and(|extension| extension == "jsonl");
    let mut runs: Vec<_> = files.map(|entry| entry.path()).filter(is_run).collect();
    runs.sort_by_key(|path| Reverse(path.clone()));
    runs
}

/// Whether a run is still writing it.
pub fn is_in_use(file: &File) -> bool {
    matches!(file.try_lock_shared().inspect(|()| _ = file.unlock()), Err(TryLockError::WouldBlock))
}

fn create_in(cache: &Path) -> Result<File> {
    let folder = cache.join(FOLDER);
    folders::make(cache, 0o755)?;
    folders::check_own(cache)?;
    folders::make(&folder, 0o700)?;
    folders::check_own(&folder)?;
    let name = format!("{:017}-{}.jsonl", SystemTime::UNIX_EPOCH.elapsed()?.as_micros(), std::process::id());
    let (mut bytes, earlier) = (0, runs(cache));
    let file = File::options().write(true).create_new(true).mode(0o600).open(folder.join(name))?;
    let _ = file.try_lock();
    for (index, path) in earlier.iter().enumerate() {
        bytes += fs::metadata(path).map_or(0, |file| file.len());
        if (index + 1 >= MAX_RUNS || bytes > MAX_BYTES) && File::open(path).is_ok_and(|file| !is_in_use(&file)) {
            let _ = fs::remove_file(path);
        }
    }
    Ok(file)
}

/// A file for the run that has just begun, if one can be made. It makes room by removing the oldest.
pub fn create() -> Option<File> {
    folders::caches().find_map(|cache| create_in(&cache).ok())
}

/// The latest comes first.
pub fn recent() -> Vec<PathBuf> {
    let mut all: Vec<_> = folders::caches().flat_map(|cache| runs(&cache)).collect();
    all.sort_by_key(|path| Reverse(path.file_name().map(ToOwned::to_owned)));
    all.dedup();
    all
}

/// How long ago one of those began.
pub fn age(path: &Path) -> Option<Duration> {
    let began = Duration::from_micros(path.file_name()?.to_str()?.split('-').next()?.parse().ok()?);
    Some(SystemTime::UNIX_EPOCH.elapsed().ok()?.saturating_sub(began))
}
