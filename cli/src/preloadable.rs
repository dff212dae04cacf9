//! Whether the loader will put the library into a program.

use object::elf::{EM_AARCH64, EM_X86_64, FileHeader64, Machine};
use object::read::elf::{FileHeader, ProgramHeader};
use object::{Endianness, FileKind, ReadCache};
use rustix::fs::{StatVfsMountFlags, getxattr, statvfs};
use rustix::process::{getgid, getuid};
use std::ffi::OsStr;
use std::fmt::{self, Display};
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

const MACHINE: Machine = if cfg!(target_arch = "x86_64") { EM_X86_64 } else { EM_AARCH64 };
/// The kernel follows this many `#!` lines, and reads this much of each.
const MAX_SCRIPTS: usize = 4;
const SCRIPT_LINE_BYTES: u64 = 256;

/// Why a program cannot be preloaded.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Obstacle {
    Static,
    SetId,
    Capabilities,
    OtherMachine,
    OtherLibc,
}

impl Obstacle {
    /// Whether the program's loader would try the library, and complain or fail.
    pub fn trips_loader(self) -> bool {
        matches!(self, Self::OtherMachine | Self::OtherLibc)
    }
}

impl Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Static => "is statically linked",
            Self::SetId => "is setuid or setgid",
            Self::Capabilities => "has file capabilities",
            Self::OtherMachine => "is built for another architecture",
            Self::OtherLibc => "does not use glibc",
        })
    }
}

/// The executable behind `program` and its obstacle. `None` also where we cannot tell; `exec` then has the last word.
pub fn check(program: &OsStr) -> Option<(PathBuf, Obstacle)> {
    let scripts = std::iter::successors(which::which(program).ok(), |path| interpreter(path));
    let path = scripts.take(MAX_SCRIPTS + 1).last()?;
    let obstacle = privilege(&path).or_else(|| linkage(&path))?;
    Some((path, obstacle))
}

/// Opening anything else, such as a named pipe, could block.
fn open_regular(path: &Path) -> Option<File> {
    path.is_file().then(|| File::open(path).ok())?
}

fn interpreter(script: &Path) -> Option<PathBuf> {
    let mut head = Vec::new();
    open_regular(script)?.take(SCRIPT_LINE_BYTES).read_to_end(&mut head).ok()?;
    let name = head.strip_prefix(b"#!")?.trim_ascii_start().split(u8::is_ascii_whitespace).next()?;
    Some(OsStr::from_bytes(name).into())
}

fn privilege(path: &Path) -> Option<Obstacle> {
    if statvfs(path).ok()?.f_flag.contains(StatVfsMountFlags::NOSUID) {
        return None;
    }
    let file = path.metadata().ok()?;
    let has = |bits: u32| file.mode() & bits == bits;
    let changes_user = has(libc::S_ISUID) && file.uid() != getuid().as_raw();
    let changes_group = has(libc::S_ISGID | libc::S_IXGRP) && file.gid() != getgid().as_raw();
    if changes_user || changes_group {
        return Some(Obstacle::SetId);
    }
    let has_capabilities = getxattr(path, "security.capability", &mut [0u8; 64]).is_ok();
    (has_capabilities && !getuid().is_root()).then_some(Obstacle::Capabilities)
}

fn linkage(path: &Path) -> Option<Obstacle> {
    let file = &ReadCache::new(open_regular(path)?);
    if FileKind::parse(file).ok()? == FileKind::Elf32 {
        return Some(Obstacle::OtherMachine);
    }
    let header = FileHeader64::<Endianness>::parse(file).ok()?;
    let order = header.endian().ok()?;
    if header.e_machine(order) != MACHINE {
        return Some(Obstacle::OtherMachine);
    }
    let is_glibc_loader = |path: &Path| path.file_name().is_some_and(|name| name.as_bytes().starts_with(b"ld-linux"));
    let segments = header.program_headers(order, file).ok()?;
    let Some(loader) = segments.iter().find_map(|segment| segment.interpreter(order, file).transpose()) else {
        return (!is_glibc_loader(path)).then_some(Obstacle::Static);
    };
    loader.ok()?.windows(7).any(|word| word == b"ld-musl").then_some(Obstacle::OtherLibc)
}
