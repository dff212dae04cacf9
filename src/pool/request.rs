//! One request for a block, in each way of waiting.

use super::block::{Block, Supplier};
use super::engine::{MakeWaker, Ticket};
use crate::error::{Error, ErrorKind};
use crate::sync::Signal;
use core::cell::LazyCell;
use core::task::{Context, Poll};
use core::time::Duration;
use std::sync::Arc;
use std::time::Instant;

/// Dropping it leaves the queue, and passes on whatever was set aside for it.
pub(super) struct Request<'a> {
    supplier: &'a Supplier,
    len: usize,
    ticket: Ticket,
}

impl<'a> Request<'a> {
    pub(super) fn new(supplier: &'a Supplier, len: usize) -> Self {
        Self { supplier, len, ticket: Ticket::default() }
    }

    fn attempt(&mut self, waker: MakeWaker<'_>) -> Result<Option<Block>, Error> {
        Ok(match self.supplier {
            Supplier::Local(engine) => {
                // SAFETY: the engine has just handed the span to us.
                engine.attempt(&mut self.ticket, self.len, waker)?.map(|span| unsafe { Block::local(engine, span) })
            }
            Supplier::Remote(worker) => worker.attempt(&mut self.ticket, self.len, waker)?.map(Block::leased),
        })
    }

    pub(super) fn now(mut self) -> Result<Block, Error> {
        let full = format_args!("the pool has no room for {} bytes now, or earlier requests are waiting", { self.len });
        self.attempt(None)?.ok_or_else(|| Error::new(ErrorKind::Full, full))
    }

    pub(super) fn wait(mut self, limit: Option<Duration>) -> Result<Block, Error> {
        let signal = LazyCell::new(|| Arc::new(Signal::new()));
        let started = LazyCell::new(Instant::now);
        let mut left = limit;
        while left != Some(Duration::ZERO) {
            if let Some(block) = self.attempt(Some(&|| signal.clone().into()))? {
                return Ok(block);
            }
            let time_left = || limit.map(|limit| limit.saturating_sub(started.elapsed()));
            // The kernel takes no timeout beyond a few hundred years.
            signal.wait(time_left().map(|left| left.min(Duration::from_secs(1 << 30))));
            left = time_left();
        }
        self.attempt(None)?.ok_or_else(|| {
            let message = format!("the pool had no room for {} bytes within {:?}", self.len, limit.unwrap_or_default());
            Error::new(ErrorKind::TimedOut, message)
        })
    }

    pub(super) fn poll(&mut self, context: &mut Context<'_>) -> Poll<Result<Block, Error>> {
        self.attempt(Some(&|| context.waker().clone())).transpose().map_or(Poll::Pending, Poll::Ready)
    }
}

impl Drop for Request<'_> {
    fn drop(&mut self) {
        match self.supplier {
            _ if !self.ticket.is_some() => {}
            Supplier::Local(engine) if engine.generation.is_current() => engine.cancel(self.ticket),
            Supplier::Remote(worker) if worker.generation.is_current() => worker.cancel(self.ticket),
            _ => {}
        }
    }
}
