//! A pool as a Python object. Whatever may wait runs without the GIL.

use crate::convert::{exception, words};
use crate::foreign::{self, Kind, Lender};
use crate::memory::Memory;
use core::pin::pin;
use core::task::{Context, Poll, Waker};
use core::time::Duration;
use millpond::{ErrorKind, Token};
use pyo3::exceptions::{PyTimeoutError, PyValueError};
use pyo3::prelude::*;
use std::sync::Arc;
use std::task::Wake;
use std::thread::{self, Thread};
use std::time::Instant;

/// How often a wait runs Python's signal handlers.
const SIGNAL_PERIOD: Duration = Duration::from_millis(50);
/// How often a wait for CUDA's memory looks for arrays that other threads have dropped.
const FENCE_PERIOD: Duration = Duration::from_millis(1);

#[pyclass(frozen, module = "millpond._native")]
pub struct Pool(Lender);

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

fn duration(name: &str, seconds: f64) -> PyResult<Duration> {
    if seconds >= 0.0 {
        Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
    } else {
        Err(PyValueError::new_err(format!("{name} is a number of seconds from 0 up, not {seconds}")))
    }
}

#[pymethods]
impl Pool {
    #[new]
    fn new(py: Python<'_>, kind: &str, budget: Option<u64>, idle_time: Option<f64>, device: usize) -> PyResult<Self> {
        let kind = match kind {
            "host" => Kind::Host,
            "shared" => Kind::Shared,
            "pinnable" => Kind::Pinnable,
            "pinned" => Kind::Pinned(device),
            "device" => Kind::Device(device),
            _ => return Err(PyValueError::new_err(format!("no pool is of the kind {kind:?}"))),
        };
        let mut builder = millpond::Pool::builder().budget(budget.map_or(usize::MAX, |bytes| bytes as usize));
        if let Some(seconds) = idle_time {
            builder = builder.idle_time(duration("idle_time", seconds)?);
        }
        py.detach(|| Lender::new(builder, kind)).map(Self).map_err(exception)
    }

    #[staticmethod]
    fn connect(py: Python<'_>, address: &str) -> PyResult<Self> {
        py.detach(|| Lender::connect(address)).map(Self).map_err(exception)
    }

    #[getter]
    fn address(&self) -> Option<&str> {
        self.0.address()
    }

    /// The request keeps its place in the queue while the handlers run.
    fn take(&self, py: Python<'_>, size: usize, timeout: Option<f64>) -> PyResult<Memory> {
        let limit = timeout.map_or(Ok(Duration::MAX), |seconds| duration("timeout", seconds))?;
        let wait = || {
            let (started, waker) = (Instant::now(), Waker::from(Arc::new(Unpark(thread::current()))));
            let mut request = pin!(self.0.take_async(size));
            let period = if self.0.is_for_cuda() { FENCE_PERIOD } else { SIGNAL_PERIOD };
            let mut signals_due = SIGNAL_PERIOD;
            loop {
                if self.0.is_for_cuda() {
                    self.0.fence_dropped_loans();
                }
                if let Poll::Ready(result) = request.as_mut().poll(&mut Context::from_waker(&waker)) {
                    return PyResult::Ok(Some(result));
                }
                let Some(left) = limit.checked_sub(started.elapsed()) else { return Ok(None) };
                thread::park_timeout(left.min(period));
                if started.elapsed() >= signals_due {
                    signals_due = started.elapsed() + SIGNAL_PERIOD;
                    // A daemon thread may still be waiting when the interpreter has ended.
                    Python::try_attach(|py| py.check_signals()).transpose()?;
                }
            }
        };
        // A request that has been holding out for a better place takes any at the end.
        match py.detach(wait)?.unwrap_or_else(|| py.detach(|| self.0.take_overdue(size))) {
            Err(error) if error.kind() == ErrorKind::TimedOut => {
                // Only an owner that has answered tells its budget.
                let cause = if error.budget().is_some() { "had no room for" } else { "did not answer a request for" };
                Err(PyTimeoutError::new_err(format!("the pool {cause} {size} bytes within {limit:?}")))
            }
            result => result.map(Memory::from).map_err(exception),
        }
    }

    fn try_take(&self, py: Python<'_>, size: usize) -> Option<Memory> {
        py.detach(|| self.0.try_take(size)).ok().map(Memory::from)
    }

    fn receive(&self, py: Python<'_>, token: [u8; Token::LEN], pin_through: Option<usize>) -> PyResult<Memory> {
        let receive = || self.0.receive(Token::from_bytes(token), pin_through);
        // Taking the GIL back from a busy thread costs more than all but pinning does.
        if pin_through.is_some() { py.detach(receive) } else { receive() }.map(Memory::from).map_err(exception)
    }

    fn fence_dropped(&self, py: Python<'_>) {
        py.detach(|| self.0.fence_dropped_loans());
    }

    fn stats(&self, py: Python<'_>) -> Vec<u64> {
        py.detach(|| words(&self.0.stats()))
    }

    fn trim(&self, py: Python<'_>) -> usize {
        py.detach(|| self.0.trim())
    }
}

#[pyfunction]
pub fn begin_capture(py: Python<'_>) {
    py.detach(foreign::begin_capture);
}

#[pyfunction]
pub fn end_capture(py: Python<'_>) {
    py.detach(foreign::end_capture);
}
