//! Snapshots in Prometheus' text format.

use crate::metrics::{PoolStats, Stats, Usage};
use core::fmt::{self, Display, Write};

const TERMS: [(&str, &str); 7] = [
    ("committed", "in all"),
    ("live", "in blocks that the program holds"),
    ("cached", "in free blocks in caches"),
    ("stranded", "free in slabs that hold other blocks"),
    ("idle", "in free resident pages"),
    ("metadata", "in the allocator's tables"),
    ("spilled", "of the others that lie in spill files"),
];

/// A page of metrics in Prometheus' text format, version 0.0.4. `Display` writes it.
///
/// ```
/// let pool = millpond::Pool::builder().host()?;
/// let page = millpond::Prometheus::new().heap(&millpond::stats()).pool("batches", &pool.stats()).to_string();
/// assert!(page.contains("\nmillpond_pool_live_bytes{pool=\"batches\"} 0\n"));
/// # Ok::<(), millpond::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Prometheus {
    /// Each metric's name and lines. The format wants a metric's samples together.
    families: Vec<(String, String)>,
}

type Labels<'a> = &'a [(&'a str, &'a str)];

impl Prometheus {
    /// An empty page.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds the `millpond_heap_*` metrics. A page has one heap.
    pub fn heap(mut self, stats: &Stats) -> Self {
        self.__heap(&[], stats);
        self
    }

    /// Adds the `millpond_pool_*` metrics, labelled `pool="name"`. Any text will do, if it differs between pools.
    pub fn pool(mut self, name: &str, stats: &PoolStats) -> Self {
        self.__pool(&[("pool", name)], stats);
        self
    }

    #[doc(hidden)]
    pub fn __heap(&mut self, labels: Labels<'_>, stats: &Stats) {
        self.memory("heap", labels, stats);
    }

    #[doc(hidden)]
    pub fn __pool(&mut self, labels: Labels<'_>, stats: &PoolStats) {
        self.memory("pool", labels, &stats.memory);
        self.__sample("pool_hits_total", "Requests served from memory that the pool had.", labels, stats.hits);
        self.__sample("pool_misses_total", "Requests for which pages were added or moved.", labels, stats.misses);
        self.__sample("pool_waits_total", "Requests that had to wait.", labels, stats.waits);
        self.__sample("pool_wait_seconds_total", "Time that requests waited.", labels, stats.waited.as_secs_f64());
        if let Some(budget) = stats.budget {
            self.__sample("pool_budget_bytes", "The budget.", labels, budget.limit);
            self.__sample("pool_room_bytes", "The part of the budget that no buffer holds.", labels, budget.room);
            self.__sample("pool_waiting_requests", "Requests that wait for room now.", labels, budget.waiting);
            self.__sample("pool_wanted_bytes", "Bytes that the waiting requests ask for.", labels, budget.wanted);
        }
    }

    fn memory(&mut self, owner: &str, labels: Labels<'_>, stats: &Stats) {
        let [current, peak] = [stats.current, stats.peak].map(Usage::terms);
        for (((term, about), current), peak) in TERMS.into_iter().zip(current).zip(peak) {
            self.__sample(&format!("{owner}_{term}_bytes"), &format!("Bytes {about}."), labels, current);
            self.__sample(&format!("{owner}_peak_{term}_bytes"), &format!("The most bytes {about}."), labels, peak);
        }
        let about = "The share of committed memory that is cached, stranded or idle.";
        self.__sample(&format!("{owner}_fragmentation_ratio"), about, labels, stats.fragmentation());
        for row in stats.classes().iter().filter(|row| row.slabs > 0) {
            let size = row.size.to_string();
            let labels = [labels, &[("size", &size)]].concat();
            for ((term, about), bytes) in TERMS[1..].iter().zip([row.live, row.cached, row.stranded]) {
                let about = format!("Bytes {about}, by size class.");
                self.__sample(&format!("{owner}_class_{term}_bytes"), &about, &labels, bytes);
            }
        }
    }

    #[doc(hidden)]
    pub fn __sample(&mut self, name: &str, about: &str, labels: Labels<'_>, value: impl Display) {
        let index = self.families.iter().position(|(known, _)| known == name).unwrap_or_else(|| {
            let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
            let heading = format!("# HELP millpond_{name} {about}\n# TYPE millpond_{name} {kind}\n");
            self.families.push((name.to_owned(), heading));
            self.families.len() - 1
        });
        let escape = |text: &str| text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
        // The format has no escape for the others, and a page is often read in a terminal.
        let escape = |text: &str| escape(text).replace(char::is_control, "\u{fffd}");
        let pairs: Vec<_> = labels.iter().map(|(label, text)| format!("{label}=\"{}\"", escape(text))).collect();
        let labels = if pairs.is_empty() { String::new() } else { format!("{{{}}}", pairs.join(",")) };
        let _ = writeln!(self.families[index].1, "millpond_{name}{labels} {value}");
    }
}

impl Display for Prometheus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.families.iter().try_for_each(|(_, lines)| f.write_str(lines))
    }
}
