//! Finding `libmillpond.so`, or writing out an embedded one, and preloading it.

use crate::folders;
use anyhow::{Context, Result, anyhow, ensure};
use rustix::fs::{StatVfsMountFlags, statvfs};
use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::hash::{DefaultHasher, Hasher};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

const NAME: &str = "libmillpond.so";
static EMBEDDED: &[u8] = include_bytes!(env!("EMBEDDED_LIBRARY"));
static EMBEDDED_WITH_STACKS: &[u8] = include_bytes!(env!("EMBEDDED_WITH_STACKS"));

/// A library that the loader will accept: the one beside the command, or else the embedded one in a cache.
pub fn locate() -> Result<PathBuf> {
    beside_command().filter(|path| check_path(path).is_ok()).map_or_else(|| cached(EMBEDDED), Ok)
}

/// The build that samples allocations.
pub fn locate_with_stacks() -> Result<PathBuf> {
    cached(EMBEDDED_WITH_STACKS)
}

/// Puts `library` first in the program's `LD_PRELOAD`, so that its `malloc` is the one that counts. Any other copy of
/// millpond there is dropped.
pub fn preload(command: &mut Command, library: Option<&Path>) {
    let existing = std::env::var_os("LD_PRELOAD").unwrap_or_default();
    let others = existing.as_bytes().split(|byte| b" :".contains(byte));
    let others = others.filter(|path| !path.is_empty() && !Path::new(OsStr::from_bytes(path)).ends_with(NAME));
    let list: Vec<_> = library.map(|path| path.as_os_str().as_bytes()).into_iter().chain(others).collect();
    command.env("LD_PRELOAD", OsStr::from_bytes(&list.join(&b':')));
    // Loading this command has reported them once. Every process in the tree would do so again.
    for (name, value) in std::env::vars_os() {
        if millpond::__private::settings::is_mistaken(name.as_bytes(), value.as_bytes()) {
            command.env_remove(name);
        }
    }
}

fn cached(library: &[u8]) -> Result<PathBuf> {
    let mut reasons = String::new();
    for folder in folders::caches() {
        match unpack(&folder, library) {
            Ok(path) => return Ok(path),
            Err(error) => reasons += &format!("{folder:?}: {error:#}; "),
        }
    }
    Err(anyhow!("nowhere to put {NAME}: {reasons}set XDG_CACHE_HOME to a folder that will do"))
}

/// Copies the library into `folder`.
pub fn install(folder: &Path) -> Result<PathBuf> {
    let copy = || {
        let path = std::path::absolute(folder)?.join(NAME);
        check_path(&path)?;
        write(&path, &beside_command().map_or_else(|| Ok(EMBEDDED.to_vec()), fs::read)?)?;
        anyhow::Ok(path)
    };
    copy().with_context(|| format!("cannot install into {folder:?}"))
}

fn beside_command() -> Option<PathBuf> {
    Some(std::env::current_exe().ok()?.with_file_name(NAME)).filter(|path| path.is_file())
}

/// The loader splits `LD_PRELOAD` at spaces and colons and expands `$`, and runs the program even if that breaks it.
fn check_path(path: &Path) -> Result<()> {
    let is_plain = !path.as_os_str().as_bytes().iter().any(|byte| b" :$".contains(byte));
    ensure!(is_plain, "LD_PRELOAD cannot name a path with a space, a colon or a dollar sign");
    Ok(())
}

fn unpack(cache: &Path, library: &[u8]) -> Result<PathBuf> {
    let mut hash = DefaultHasher::new();
    hash.write(library);
    let path = std::path::absolute(cache)?.join(format!("{:016x}", hash.finish())).join(NAME);
    check_path(&path)?;
    folders::make(cache, 0o755)?;
    folders::check_own(cache)?;
    ensure!(!statvfs(cache)?.f_flag.contains(StatVfsMountFlags::NOEXEC), "it is mounted noexec");
    if !fs::read(&path).is_ok_and(|found| found == library) {
        write(&path, library)?;
    }
    Ok(path)
}

/// By renaming, so that running programs keep the old file and starting ones never see half of the new.
fn write(path: &Path, library: &[u8]) -> Result<()> {
    let folder = path.parent().context("the path has no folder")?;
    folders::make(folder, 0o755)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(library)?;
    file.as_file().set_permissions(Permissions::from_mode(0o755))?;
    file.persist(path)?;
    Ok(())
}
