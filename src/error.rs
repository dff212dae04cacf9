//! What a pool can refuse, and why.

use crate::metrics::Budget;
use crate::os::Errno;
use core::fmt::{self, Debug, Display};
use std::io;

/// An error from a pool. Its message names the cause and the numbers; match on [`Error::kind`].
#[derive(Clone)]
pub struct Error(Box<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    message: String,
    budget: Option<Budget>,
}

/// The cause of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// No wait would help: the request is larger than the whole budget, or the budget is held by buffers that all
    /// wait to grow.
    OverBudget,
    /// The budget had no room, or earlier requests were waiting, and the call does not wait.
    Full,
    /// The budget had no room within the time allowed.
    TimedOut,
    /// The system or the device has no more memory, even after the pool gave back what was idle.
    OutOfMemory,
    /// The token is stale, was received before, is damaged or belongs to another pool.
    InvalidToken,
    /// The process that made the shared pool has ended, or has dropped it.
    Disconnected,
    /// There is no CUDA driver, or no such device.
    NoDriver,
    /// The call does not suit its arguments, this kind of pool or this process.
    InvalidInput,
    /// A system call or the driver failed for another reason.
    Other,
}

impl Error {
    #[cold]
    pub(crate) fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self(Box::new(Details { kind, message: message.to_string(), budget: None }))
    }

    pub(crate) fn with_budget(mut self, budget: Option<Budget>) -> Self {
        self.0.budget = budget;
        self
    }

    pub(crate) fn invalid(message: impl Display) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    /// For `map_err`, on a system call that was meant to do `what`.
    pub(crate) fn system(what: &str) -> impl Fn(Errno) -> Self {
        move |errno| {
            let is_memory = matches!(errno, libc::ENOMEM | libc::ENOSPC);
            let kind = if is_memory { ErrorKind::OutOfMemory } else { ErrorKind::Other };
            Self::new(kind, format_args!("cannot {what}: {}", io::Error::from_raw_os_error(errno)))
        }
    }

    /// The cause.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// For [`Full`](ErrorKind::Full) and [`TimedOut`](ErrorKind::TimedOut), the pool's budget just after the refusal.
    pub fn budget(&self) -> Option<Budget> {
        self.0.budget
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)?;
        self.budget().map_or(Ok(()), |budget| write!(f, ": {budget}"))
    }
}

impl Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

impl std::error::Error for Error {}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match error.kind() {
            ErrorKind::OverBudget | ErrorKind::InvalidInput => io::ErrorKind::InvalidInput,
            ErrorKind::Full => io::ErrorKind::WouldBlock,
            ErrorKind::TimedOut => io::ErrorKind::TimedOut,
            ErrorKind::OutOfMemory => io::ErrorKind::OutOfMemory,
            ErrorKind::InvalidToken => io::ErrorKind::InvalidData,
            ErrorKind::Disconnected => io::ErrorKind::NotConnected,
            ErrorKind::NoDriver => io::ErrorKind::NotFound,
            ErrorKind::Other => io::ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}
