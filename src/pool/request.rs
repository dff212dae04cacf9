//! One request for room in the budget, in each way of waiting.

use super::block::{Block, Supplier};
use super::engine::{Engine, MakeWaker, Resize, Ticket};
#[cfg(native)]
use super::remote::{Answer, Deferred, Demand, Worker};
use crate::error::{Error, ErrorKind};
use crate::os::Span;
use crate::sync::Signal;
use core::cell::LazyCell;
use core::task::{Context, Poll};
use core::time::Duration;
use std::sync::Arc;
use std::time::Instant;

/// The kernel takes no timeout beyond a few hundred years.
const LONGEST_SLEEP: Duration = Duration::from_secs(1 << 30);

/// What a request is for.
pub(super) trait Goal {
    type Output;

    /// The bytes that it adds.
    fn bytes(&self) -> usize;

    /// See [`Engine::attempt`].
    fn attempt(&mut self, engine: &Arc<Engine>, ticket: &mut Ticket, waker: MakeWaker<'_>) -> Attempt<Self>;

    /// What to ask of the pool's owner.
    #[cfg(native)]
    fn demand(&mut self) -> Demand;

    #[cfg(native)]
    fn accept(&mut self, worker: &Arc<Worker>, answer: Answer) -> Attempt<Self>;
}

/// `None` while there is no room.
type Attempt<G> = Result<Option<<G as Goal>::Output>, Error>;

/// A block for this many bytes.
pub(super) struct NewBlock(usize);

impl Goal for NewBlock {
    type Output = Block;

    fn bytes(&self) -> usize {
        self.0
    }

    fn attempt(&mut self, engine: &Arc<Engine>, ticket: &mut Ticket, waker: MakeWaker<'_>) -> Attempt<Self> {
        // SAFETY: the engine has just handed the span to us.
        Ok(engine.attempt(ticket, self.0, waker)?.map(|span| unsafe { Block::local(engine, span) }))
    }

    #[cfg(native)]
    fn demand(&mut self) -> Demand {
        Demand::Take(self.0)
    }

    #[cfg(native)]
    fn accept(&mut self, worker: &Arc<Worker>, answer: Answer) -> Attempt<Self> {
        match answer {
            Answer::Granted(grant) => worker.accept(&grant).map(Block::leased).map(Some),
            Answer::NoRoom => Ok(None),
            Answer::Refused(error) | Answer::Lost(error) => Err(error),
        }
    }
}

/// That a block be longer.
///
/// The owner moves a worker's block while the worker is not looking. So the block is empty until this is dropped, in
/// case it never is, and stays empty if the worker cannot learn or map its new place.
pub(super) struct LongerBlock<'a> {
    block: &'a mut Block,
    /// Its `block` is where the bytes are now.
    resize: Resize,
    old: Span,
}

impl Goal for LongerBlock<'_> {
    type Output = ();

    fn bytes(&self) -> usize {
        self.resize.len - self.old.len()
    }

    fn attempt(&mut self, engine: &Arc<Engine>, ticket: &mut Ticket, waker: MakeWaker<'_>) -> Attempt<Self> {
        // SAFETY: rule 1 (one holder), and the block gets the new span when this is dropped.
        Ok(unsafe { engine.attempt_resize(ticket, self.resize, waker) }?.map(|longer| self.resize.block = longer))
    }

    #[cfg(native)]
    fn demand(&mut self) -> Demand {
        let key = self.block.current_lease().map_or(0, |lease| lease.key);
        // SAFETY: the span is empty.
        unsafe { self.block.replace_span(Span::at(self.resize.block.start, 0)) };
        Demand::Resize { key, len: self.resize.len, kept: self.resize.kept }
    }

    #[cfg(native)]
    fn accept(&mut self, worker: &Arc<Worker>, answer: Answer) -> Attempt<Self> {
        let longer = match answer {
            Answer::NoRoom => return Ok(None),
            Answer::Refused(error) => return Err(error),
            Answer::Granted(grant) => worker.map(&grant),
            Answer::Lost(error) => Err(error),
        };
        self.resize.block = *longer.as_ref().unwrap_or(&Span::at(self.resize.block.start, 0));
        longer.map(|_| Some(()))
    }
}

impl Drop for LongerBlock<'_> {
    fn drop(&mut self) {
        // SAFETY: the span is the block's old one, or the one that its pool has put in that one's place, or empty.
        unsafe { self.block.replace_span(self.resize.block) };
        self.block.note_change(self.old);
    }
}

/// Dropping it leaves the queue, and passes on whatever was set aside for it.
pub(super) struct Request<'a, G: Goal = NewBlock> {
    supplier: &'a Supplier,
    goal: G,
    ticket: Ticket,
    /// In a worker, once [`Self::poll`] has been called.
    #[cfg(native)]
    deferred: Option<Arc<Deferred>>,
}

impl<'a> Request<'a> {
    pub(super) fn new(supplier: &'a Supplier, len: usize) -> Self {
        Self::for_goal(supplier, NewBlock(len))
    }
}

impl<'a> Request<'a, LongerBlock<'a>> {
    /// For a block of `supplier` to hold `len` bytes, more than it does. Its first `kept` bytes survive a move.
    pub(super) fn lengthen(supplier: &'a Supplier, block: &'a mut Block, len: usize, kept: usize) -> Self {
        Self::for_goal(
            supplier,
            LongerBlock { resize: Resize { block: block.span(), len, kept }, old: block.span(), block },
        )
    }
}

impl<'a, G: Goal> Request<'a, G> {
    fn for_goal(supplier: &'a Supplier, goal: G) -> Self {
        Self {
            supplier,
            goal,
            ticket: Ticket::default(),
            #[cfg(native)]
            deferred: None,
        }
    }

    fn attempt(&mut self, waker: MakeWaker<'_>) -> Attempt<G> {
        match self.supplier {
            Supplier::Local(engine) => self.goal.attempt(engine, &mut self.ticket, waker),
            #[cfg(native)]
            Supplier::Remote(worker) => {
                let answer = worker.attempt(&mut self.ticket, self.goal.demand(), waker);
                self.goal.accept(worker, answer)
            }
        }
    }

    /// The last try. `when` ends the message of its refusal.
    fn finish(mut self, kind: ErrorKind, when: impl core::fmt::Display) -> Result<G::Output, Error> {
        self.attempt(None)?.ok_or_else(|| {
            let message = format_args!("the pool has no room for {} more bytes {when}", self.goal.bytes());
            Error::new(kind, message).with_budget(self.supplier.budget())
        })
    }

    pub(super) fn now(self) -> Result<G::Output, Error> {
        self.finish(ErrorKind::Full, "now")
    }

    pub(super) fn wait(mut self, limit: Option<Duration>) -> Result<G::Output, Error> {
        let signal = LazyCell::new(|| Arc::new(Signal::new()));
        let started = LazyCell::new(Instant::now);
        let mut left = limit;
        while left != Some(Duration::ZERO) {
            if let Some(output) = self.attempt(Some(&|| signal.clone().into()))? {
                return Ok(output);
            }
            let time_left = || limit.map(|limit| limit.saturating_sub(started.elapsed()));
            signal.wait(time_left().map(|left| left.min(LONGEST_SLEEP)));
            left = time_left();
        }
        self.finish(ErrorKind::TimedOut, format_args!("after {:?}", limit.unwrap_or_default()))
    }

    /// In a worker this waits for the owner's answer, though not for room.
    pub(super) fn poll_here(&mut self, context: &mut Context<'_>) -> Poll<Result<G::Output, Error>> {
        self.attempt(Some(&|| context.waker().clone())).transpose().map_or(Poll::Pending, Poll::Ready)
    }

    /// Never waits for another process.
    pub(super) fn poll(&mut self, context: &mut Context<'_>) -> Poll<Result<G::Output, Error>> {
        match self.supplier {
            Supplier::Local(_) => self.poll_here(context),
            #[cfg(native)]
            Supplier::Remote(worker) => self.poll_owner(worker, context),
        }
    }

    #[cfg(native)]
    fn poll_owner(&mut self, worker: &Arc<Worker>, context: &mut Context<'_>) -> Poll<Result<G::Output, Error>> {
        let deferred = match &self.deferred {
            Some(deferred) => deferred,
            None => self.deferred.insert(Deferred::new(worker, self.goal.demand())?),
        };
        let answer = deferred.poll(worker, context.waker());
        answer.and_then(|answer| self.goal.accept(worker, answer).transpose()).map_or(Poll::Pending, Poll::Ready)
    }
}

impl<G: Goal> Drop for Request<'_, G> {
    fn drop(&mut self) {
        match self.supplier {
            Supplier::Local(engine) if self.ticket.is_some() && engine.generation.is_current() => {
                engine.cancel(self.ticket);
            }
            #[cfg(native)]
            Supplier::Remote(worker) if worker.generation.is_current() => {
                if self.ticket.is_some() {
                    worker.cancel(self.ticket);
                }
                if let Some(answer) = self.deferred.take().and_then(|deferred| deferred.end(worker)) {
                    // Nobody is left to hear of a failure.
                    let _ = self.goal.accept(worker, answer);
                }
            }
            _ => {}
        }
    }
}
