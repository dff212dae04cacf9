//! The folders that are millpond's own, and the user's alone.

use anyhow::{Result, ensure};
use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

/// The user's cache, and then a folder among the temporary files.
pub fn caches() -> impl Iterator<Item = PathBuf> {
    let xdg = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let cache = xdg.or_else(|| Some(std::env::home_dir()?.join(".cache"))).map(|cache| cache.join("millpond"));
    let temporary = std::env::temp_dir().join(format!("millpond-{}", rustix::process::geteuid().as_raw()));
    cache.into_iter().chain([temporary])
}

pub fn make(folder: &Path, mode: u32) -> std::io::Result<()> {
    DirBuilder::new().recursive(true).mode(mode).create(folder)
}

/// Whoever could write there could run code in the user's programs, or replace a recording.
pub fn check_own(folder: &Path) -> Result<()> {
    let (link, folder) = (fs::symlink_metadata(folder)?, fs::metadata(folder)?);
    let user = rustix::process::geteuid().as_raw();
    ensure!(link.uid() == user && folder.uid() == user && folder.mode() & 0o022 == 0, "other users can write to it");
    Ok(())
}
