//! The files of code that each process has mapped.

use crate::kernel::budget::thread_seconds;
use crate::kernel::maps;
use crate::kernel::tree::Tree;
use crate::recording::Module;
use procfs::process::MMapPath;
use std::collections::HashMap;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

/// A process's mappings are read again no sooner than this many times what the last reading took.
const PAUSE_IN_COSTS: f64 = 50.0;

struct Mapping {
    addresses: Range<u64>,
    offset: u64,
    module: Arc<Module>,
}

/// One process's code.
#[derive(Clone)]
pub struct CodeMap {
    /// In order of address.
    mappings: Arc<[Mapping]>,
    /// The kernel's count of executable bytes when they were read.
    counted: u64,
    next_reading: Instant,
    /// Whether code has come or gone since.
    pub is_stale: bool,
    /// Without code that the job has generated, in memory or in a file.
    library_bytes: u64,
}

pub struct Code {
    processes: HashMap<i32, CodeMap>,
    modules: HashMap<(PathBuf, u64), Arc<Module>>,
    /// In Unix seconds.
    started: i64,
}

impl CodeMap {
    /// The module that has `address`, and the offset in its file.
    pub fn locate(&self, address: u64) -> Option<(Arc<Module>, u64)> {
        let mapping = self.mappings.get(self.mappings.partition_point(|mapping| mapping.addresses.end <= address))?;
        Some((mapping.module.clone(), address.checked_sub(mapping.addresses.start)? + mapping.offset))
    }
}

impl Code {
    pub fn new() -> Self {
        let started = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() as i64;
        Self { processes: HashMap::new(), modules: HashMap::new(), started }
    }

    pub fn of(&self, process: i32) -> Option<&CodeMap> {
        self.processes.get(&process)
    }

    /// The most library code that one process has loaded.
    pub fn library_bytes(&self) -> u64 {
        self.processes.values().map(|map| map.library_bytes).max().unwrap_or(0)
    }

    /// Drops the processes that have ended. Until then their last stacks can be read.
    pub fn forget_ended(&mut self, tree: &Tree) {
        self.processes.retain(|id, _| tree.members.contains_key(id));
    }

    pub fn update(&mut self, tree: &Tree) {
        for (&id, member) in &tree.members {
            if member.is_new {
                let inherited = self.processes.get(&member.parent).filter(|_| member.is_forked).cloned();
                self.processes.remove(&id);
                self.processes.extend(inherited.map(|map| (id, map)));
            }
            let is_due = self.processes.get_mut(&id).is_none_or(|map| {
                map.is_stale = map.counted != member.code || member.code == 0;
                map.is_stale && map.next_reading <= Instant::now()
            });
            if let Some(map) = is_due.then(|| self.read(id, member.code)).flatten() {
                self.processes.insert(id, map);
            }
        }
    }

    fn read(&mut self, id: i32, counted: u64) -> Option<CodeMap> {
        let (began, mut library_bytes) = (thread_seconds(), 0);
        let mappings = maps::with_permission(id, 'x').into_iter().filter_map(|map| {
            let MMapPath::Path(path) = map.pathname else { return None };
            let module = self.modules.entry((path, map.inode)).or_insert_with_key(|(path, _)| {
                let (bytes, modified) = path.metadata().map_or((0, 0), |file| (file.size(), file.mtime()));
                Arc::new(Module { path: path.display().to_string(), bytes, modified })
            });
            let is_generated =
                module.bytes == 0 || module.modified > self.started || module.path.contains("/torchinductor_");
            library_bytes += if is_generated { 0 } else { map.address.1 - map.address.0 };
            Some(Mapping { addresses: map.address.0..map.address.1, offset: map.offset, module: module.clone() })
        });
        let mappings = Some(mappings.collect::<Arc<[_]>>()).filter(|mappings| !mappings.is_empty())?;
        let next_reading = Instant::now() + Duration::from_secs_f64(PAUSE_IN_COSTS * (thread_seconds() - began));
        Some(CodeMap { mappings, counted, next_reading, is_stale: false, library_bytes })
    }
}
