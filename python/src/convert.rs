//! Errors, sizes and snapshots, as Python has them.

use millpond::__private::{layout, settings};
use millpond::{Error, ErrorKind, PoolStats};
use pyo3::exceptions::{PyConnectionError, PyMemoryError, PyRuntimeError, PyTimeoutError, PyValueError};
use pyo3::prelude::*;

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

pub fn words(stats: &PoolStats) -> Vec<u64> {
    layout::stats_to_words(stats).collect()
}

#[pyfunction]
pub fn parse_size(text: &str) -> Option<u64> {
    settings::parse_size(text.as_bytes())
}
