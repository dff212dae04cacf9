//! The shared memory that a job is known to have been charged for.
//!
//! A cgroup charges a page to whoever touched it first, and nothing else records who that was. So only what a segment gains
//! while the job can write to it counts. Of what it had when the job was first seen with it, a new memfd counts whole, and a
//! new file in `/dev/shm` as far as the job's writes and faults explain it.

use crate::kernel::segments::{self, FOLDER, Key, LITTLE, bytes_of, key_of_file, key_of_mapping};
use crate::kernel::tree::Tree;
use crate::kernel::{listing, maps};
use millpond::__private::watch::BOARD_NAME;
use procfs::process::{MMPermissions, MMapPath, MemoryMap};
use procfs::{Current, SharedMemorySegments};
use std::collections::{HashMap, HashSet};
use std::fs::{self, Metadata};
use std::os::unix::fs::{DirEntryExt, MetadataExt};
use std::path::{Path, PathBuf};

/// A segment that the job has been seen to hold for writing.
struct Held {
    /// Its bytes when that was last so.
    bytes: u64,
    /// The part that may be another's.
    unexplained: u64,
    /// By which it outlives its descriptors.
    path: PathBuf,
}

pub struct Segments {
    held: HashMap<Key, Held>,
    /// The files that were there at the last survey, or before the job.
    old: HashSet<Key>,
    /// Those that the job found, or that a process outside it holds. They never count whole.
    foreign: HashSet<Key>,
    /// The bytes of the job's System V segments.
    system_v: HashMap<Key, u64>,
    /// By process: its [`segments::output_bytes`] at the last survey.
    output: HashMap<i32, u64>,
}

fn is_board(path: &Path) -> bool {
    path.as_os_str()
        .as_encoded_bytes()
        .strip_prefix(b"/memfd:")
        .is_some_and(|name| name.starts_with(BOARD_NAME.to_bytes()))
}

fn writable_path(map: &MemoryMap) -> Option<&Path> {
    match &map.pathname {
        MMapPath::Path(path) if map.perms.contains(MMPermissions::SHARED | MMPermissions::WRITE) && !is_board(path) => {
            Some(path)
        }
        _ => None,
    }
}

/// The segments that a process has open or mapped for writing, and whose size can be asked for.
fn writable(id: i32, maps_any: bool) -> Vec<(PathBuf, Metadata)> {
    // A descriptor's link has the rights that it was opened with.
    let is_writable = |link: &Path| fs::symlink_metadata(link).is_ok_and(|link| link.mode() & libc::S_IWUSR != 0);
    let open = segments::descriptors(id)
        .filter(|(link, target)| segments::is_segment(target) && !is_board(target) && is_writable(link));
    let open = open.filter_map(|(link, target)| Some((target, fs::metadata(link).ok()?)));
    let mapped = maps_any.then(|| maps::with_permission(id, 's')).into_iter().flatten().filter_map(|map| {
        let path = writable_path(&map).filter(|path| path.starts_with(FOLDER))?;
        let file = fs::metadata(path).ok().filter(|file| key_of_file(file) == key_of_mapping(&map))?;
        Some((path.to_owned(), file))
    });
    open.chain(mapped).collect()
}

impl Segments {
    /// `existing` are those that were there before the job.
    pub fn new(existing: HashSet<Key>) -> Self {
        let (held, system_v, output) = Default::default();
        Self { held, old: existing.clone(), foreign: existing, system_v, output }
    }

    /// As of the last survey.
    pub fn bytes(&self) -> u64 {
        let files = self.held.values().map(|held| held.bytes.saturating_sub(held.unexplained));
        files.chain(self.system_v.values().copied()).sum()
    }

    /// The most that the job can have put in segments since the last call.
    fn new_output(&mut self, tree: &Tree) -> u64 {
        let earlier = std::mem::take(&mut self.output);
        let each = tree.members.iter().map(|(&id, member)| {
            let bytes = segments::output_bytes(id, member);
            self.output.insert(id, bytes);
            bytes.saturating_sub(*earlier.get(&id).unwrap_or(&0))
        });
        each.sum()
    }

    pub fn survey(&mut self, tree: &Tree) {
        let device = fs::metadata(FOLDER).map_or(0, |folder| folder.dev());
        let listed = listing::entries(FOLDER).map(|entry| (device, entry.ino())).collect();
        let found: Vec<_> =
            tree.members.iter().flat_map(|(&id, member)| writable(id, member.shared > LITTLE)).collect();
        let (mut output, mut earlier) = (self.new_output(tree), std::mem::take(&mut self.held));
        for (path, file) in found {
            let (key, bytes) = (key_of_file(&file), bytes_of(&file));
            if self.held.contains_key(&key) {
                continue;
            }
            let unexplained = match earlier.remove(&key) {
                Some(held) => held.unexplained.min(bytes),
                None if self.old.contains(&key) || self.foreign.contains(&key) => bytes,
                None if !path.starts_with(FOLDER) => 0,
                // Subfolders are not listed, so a file there may be old.
                None if path.parent() != Some(Path::new(FOLDER)) => bytes,
                None => {
                    let explained = bytes.min(output);
                    output -= explained;
                    bytes - explained
                }
            };
            self.held.insert(key, Held { bytes, unexplained, path });
        }
        for (key, held) in earlier {
            // Its mappings may be all that is left of it, and they cannot tell whose pages they have.
            if held.unexplained > LITTLE {
                self.foreign.insert(key);
            }
            let file = fs::metadata(&held.path).ok().filter(|file| key_of_file(file) == key);
            self.held.extend(file.map(|file| (key, Held { bytes: held.bytes.min(bytes_of(&file)), ..held })));
        }
        self.old = listed;

        let all = SharedMemorySegments::current().map(|all| all.0).unwrap_or_default().into_iter();
        let is_new_own = |maker| tree.members.contains_key(&maker);
        let own = all.filter(|segment| self.system_v.contains_key(&(0, segment.shmid)) || is_new_own(segment.cpid));
        self.system_v = own
            .map(|segment| ((0, segment.shmid), segment.rss))
            .filter(|(key, _)| !self.foreign.contains(key))
            .collect();
    }

    /// Whether a mapping is all that shows a segment of the job's, as for shared anonymous memory.
    pub fn is_only_mapped(&self, map: &MemoryMap) -> bool {
        let key = key_of_mapping(map);
        let is_in_memory = |path: &Path| segments::is_segment(path) || path == Path::new("/dev/zero (deleted)");
        writable_path(map).is_some_and(is_in_memory)
            && !self.held.contains_key(&key)
            && !self.old.contains(&key)
            && !self.foreign.contains(&key)
    }

    /// Stops counting what a process outside the job holds too: that one may have filled it. This reads all of `/proc`.
    pub fn leave_out_outsiders(&mut self, tree: &Tree) {
        let outsiders = listing::numbers("/proc").filter(|&id| id != std::process::id() as i32 && !tree.reaches(id));
        for id in outsiders {
            let open = segments::descriptors(id).filter(|(_, target)| segments::is_segment(target));
            let open = open.filter_map(|(link, _)| Some(key_of_file(&fs::metadata(link).ok()?)));
            for key in open.chain(maps::with_permission(id, 's').iter().map(key_of_mapping)) {
                self.foreign.insert(key);
                self.system_v.remove(&key);
                self.held.entry(key).and_modify(|held| held.unexplained = held.bytes);
            }
        }
    }
}
