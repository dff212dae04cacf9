//! Errors, sizes and snapshots, as Python has them.

use bytesize::ByteSize;
use millpond::{Error, ErrorKind, PoolStats, Stats, Usage};
use pyo3::exceptions::{PyConnectionError, PyMemoryError, PyRuntimeError, PyTimeoutError, PyValueError};
use pyo3::prelude::*;

/// The current terms, the peaks and the classes.
pub type StatsFields = ([usize; 7], [usize; 7], Vec<[usize; 5]>);
/// Then hits, misses, waits and the seconds waited.
pub type PoolStatsFields = (StatsFields, u64, u64, u64, f64);

pub fn exception(error: Error) -> PyErr {
    let new = match error.kind() {
        ErrorKind::OverBudget | ErrorKind::OutOfMemory => PyMemoryError::new_err,
        ErrorKind::Full | ErrorKind::TimedOut => PyTimeoutError::new_err,
        ErrorKind::InvalidToken | ErrorKind::Disconnected => PyConnectionError::new_err,
        ErrorKind::InvalidInput => PyValueError::new_err,
        _ => PyRuntimeError::new_err,
    };
    new(error.to_string())
}

pub fn stats_fields(stats: &Stats) -> StatsFields {
    let terms = |all: Usage| [all.committed, all.live, all.cached, all.stranded, all.idle, all.metadata, all.spilled];
    let classes = stats.classes().iter().map(|row| [row.size, row.slabs, row.live, row.cached, row.stranded]);
    (terms(stats.current), terms(stats.peak), classes.collect())
}

pub fn pool_stats_fields(stats: &PoolStats) -> PoolStatsFields {
    (stats_fields(&stats.memory), stats.hits, stats.misses, stats.waits, stats.waited.as_secs_f64())
}

#[pyfunction]
pub fn parse_size(text: &str) -> Option<u64> {
    text.trim().parse().ok().map(|ByteSize(bytes)| bytes)
}
