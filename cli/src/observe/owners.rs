//! Who is behind memory that grows outside the heap: the library that mapped it, or the mapped file.

use super::mappers;
use crate::kernel::budget::Budget;
use crate::kernel::maps;
use crate::recording::{Gauge, Gauges, Owner, Row};
use procfs::process::MMapPath;
use std::collections::HashMap;
use std::time::Instant;

/// A process is looked at again when it has grown by an eighth, and by this much.
const LEAST_GROWTH: u64 = 3 << 20;

/// What a process had when it was last looked at.
#[derive(Default)]
struct Look {
    gauges: Gauges,
    /// Resident bytes, by the library that mapped them and by the file that is mapped.
    callers: HashMap<String, u64>,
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
            }
        }
        let earlier = self.looks.remove(&id).unwrap_or_default();
        let file_growth =
            |(path, bytes): &(&String, &u64)| bytes.saturating_sub(*earlier.files.get(*path).unwrap_or(&0));
        let file = look.files.iter().max_by_key(file_growth).filter(|file| file_growth(file) > LEAST_GROWTH / 2);
        let callers = outside_growth.and_then(|_| self.budget.spend(|| mappers::resident_by_caller(id, &mappings)).0);
        look.callers = callers.unwrap_or_else(|| earlier.callers.clone());
        let grown = |(name, bytes): (&'_ String, &u64)| {
            (bytes.saturating_sub(*earlier.callers.get(name).unwrap_or(&0)), name.clone())
        };
        let caller = look
            .callers
            .iter()
            .map(grown)
            .max()
            .filter(|(bytes, _)| outside_growth.is_some_and(|all| *bytes > all / 3));
        let is_on_millpond = mappings.iter().filter_map(mappers::file_name).any(|name| name.contains("libmillpond"));
        let outside = if is_on_millpond {
            caller.map(|(_, name)| owner_of(name))
        } else {
            outside_growth.map(|_| Owner::OwnMalloc)
        };
        let owners =
            [(Gauge::FileCache, file.map(|(path, _)| Owner::Named(path.clone()))), (Gauge::OutsideHeap, outside)];
        look.files.retain(|_, bytes| *bytes > LEAST_GROWTH / 4);
        self.looks.insert(id, look);
        Some((program, owners.into_iter().filter_map(|(term, owner)| Some((term, owner?))).collect()))
    }
}

fn owner_of(library: String) -> Owner {
    match &library {
        name if name.starts_with("python3") || name.starts_with("libpython3") => Owner::Python,
        name if name.starts_with("libarrow") => Owner::Arrow,
        name if name.contains("polars") => Owner::Polars,
        name if name.starts_with("libjvm") => Owner::Jvm,
        _ => Owner::Named(library),
    }
}
