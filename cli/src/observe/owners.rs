//! Who is behind memory that grows outside the heap, judged from a process's libraries and from how it was mapped.

use crate::kernel::budget::Budget;
use crate::kernel::maps;
use crate::recording::{Gauge, Gauges, Owner, Row};
use procfs::process::{MMapPath, MemoryMap, VmFlags};
use std::collections::HashMap;
use std::time::Instant;

/// A process is looked at again when it has grown by an eighth, and by this much.
const LEAST_GROWTH: u64 = 3 << 20;
/// Parts of the names of libraries that take their memory from the kernel.
const ALLOCATORS: [&str; 5] = ["jemalloc", "mimalloc", "tcmalloc", "libtbbmalloc", "libnode"];

/// What a process had when it was last looked at.
#[derive(Default)]
struct Look {
    gauges: Gauges,
    /// Anonymous bytes in mappings made with `MAP_NORESERVE`, as jemalloc's and mimalloc's are and CPython's are not.
    unreserved: u64,
    files: HashMap<String, u64>,
}

pub struct Owners {
    started: Instant,
    budget: Budget,
    looks: HashMap<i32, Look>,
}

impl Owners {
    pub fn new() -> Self {
        Self { started: Instant::now(), budget: Budget::new(0.002, 0.015), looks: HashMap::new() }
    }

    /// Looks at the process that has grown most, and returns its program's number and the owners of its terms.
    pub fn update(&mut self, rows: &[Row]) -> Option<(u32, Vec<(Gauge, Owner)>)> {
        self.budget.is_due((self.started.elapsed().as_secs_f64() / 3.0).clamp(1.0, 30.0)).then_some(())?;
        self.looks.retain(|id, _| rows.iter().any(|row| row.0 == *id));
        let growth = |Row(id, _, now): &Row, term| {
            let before = self.looks.get(id).map_or(0, |look| look.gauges.get(term));
            Some(now.get(term).saturating_sub(before)).filter(|&growth| growth > LEAST_GROWTH.max(before / 8))
        };
        let most = |row| growth(row, Gauge::OutsideHeap).max(growth(row, Gauge::FileCache));
        let row = rows.iter().filter(|row| most(row).is_some()).max_by_key(|row| most(row))?;
        let (outside_growth, &Row(id, program, gauges)) = (growth(row, Gauge::OutsideHeap), row);
        let mappings = self.budget.spend(|| maps::with_sizes(id, "smaps")).0?;

        let mut look = Look { gauges, ..Look::default() };
        for map in &mappings {
            let bytes = |name| maps::field(map, name).unwrap_or(0);
            if let MMapPath::Path(path) = &map.pathname {
                *look.files.entry(path.display().to_string()).or_default() +=
                    bytes("Rss").saturating_sub(bytes("Anonymous"));
            } else if map.extension.vm_flags.contains(VmFlags::NR) {
                look.unreserved += bytes("Anonymous");
            }
        }
        let earlier = self.looks.remove(&id).unwrap_or_default();
        let file_growth =
            |(path, bytes): &(&String, &u64)| bytes.saturating_sub(*earlier.files.get(*path).unwrap_or(&0));
        let file = look.files.iter().max_by_key(file_growth).filter(|file| file_growth(file) > LEAST_GROWTH / 2);
        let outside = outside_growth.and_then(|growth| {
            outside_owner(&mappings, look.unreserved.saturating_sub(earlier.unreserved) > growth / 3)
        });
        let owners =
            [(Gauge::FileCache, file.map(|(path, _)| Owner::Named(path.clone()))), (Gauge::OutsideHeap, outside)];
        look.files.retain(|_, bytes| *bytes > LEAST_GROWTH / 4);
        self.looks.insert(id, look);
        Some((program, owners.into_iter().filter_map(|(term, owner)| Some((term, owner?))).collect()))
    }
}

fn outside_owner(mappings: &[MemoryMap], is_unreserved: bool) -> Option<Owner> {
    let files = mappings.iter().filter_map(|map| match &map.pathname {
        MMapPath::Path(path) => path.file_name()?.to_str(),
        _ => None,
    });
    let find = |part: &str| files.clone().find(|name| name.contains(part));
    let has = |part| find(part).is_some();
    let library = || match (has("libarrow"), has("polars")) {
        (true, true) => Some(Owner::ArrowOrPolars),
        (true, false) => Some(Owner::Arrow),
        (false, true) => Some(Owner::Polars),
        _ => has("libjvm")
            .then_some(Owner::Jvm)
            .or_else(|| Some(Owner::Named(ALLOCATORS.into_iter().find_map(find)?.into()))),
    };
    let is_python = files.clone().any(|name| name.starts_with("python3") || name.starts_with("libpython3"));
    match (has("libmillpond"), is_python && !is_unreserved) {
        (false, _) => Some(Owner::OwnMalloc),
        (true, true) => Some(Owner::Python),
        // A free-threaded interpreter keeps its objects in a mimalloc of its own.
        (true, false) => library().or(is_python.then_some(Owner::Python)),
    }
}
