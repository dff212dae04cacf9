//! One request for room in the budget, in each way of waiting.

use super::block::{Block, Supplier};
use super::engine::{Engine, MakeWaker, Resize, Ticket};
#[cfg(native)]
use super::remote::{Answer, Deferred, Demand, Worker};
use super::stock::Stale;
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
/// The least that a worker's request with a timeout waits for each answer of the pool's owner.
const TIMED_PATIENCE: Duration = Duration::from_millis(250);
/// The same for a request that does not wait for room. Its caller has set no limit, and the owner may be committing pages.
const UNTIMED_PATIENCE: Duration = Duration::from_secs(1);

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

/// A block for `len` bytes. A zeroing pool clears the first `shown` of them.
pub(super) struct NewBlock {
    len: usize,
    shown: usize,
}

impl NewBlock {
    fn clear(&self, block: Block, stale: &Stale) -> Block {
        // SAFETY: rule 1 (one holder), and only host memory has stale parts.
        unsafe { stale.clear(Span::at(block.span().start, self.shown.min(block.span().len()))) };
        block
    }
}

impl Goal for NewBlock {
    type Output = Block;

    fn bytes(&self) -> usize {
        self.len
    }

    fn attempt(&mut self, engine: &Arc<Engine>, ticket: &mut Ticket, waker: MakeWaker<'_>) -> Attempt<Self> {
        let Some(span) = engine.attempt(ticket, self.len, waker)? else { return Ok(None) };
        // SAFETY: the engine has just handed the span to us.
        Ok(Some(self.clear(unsafe { Block::local(engine, span) }, &engine.begin_use(span))))
    }

    #[cfg(native)]
    fn demand(&mut self) -> Demand {
        Demand::Take(self.len)
    }

    #[cfg(native)]
    fn accept(&mut self, worker: &Arc<Worker>, answer: Answer) -> Attempt<Self> {
        match answer {
            Answer::Granted(grant) => Ok(Some(self.clear(Block::leased(worker.accept(&grant)?), &grant.stale))),
            Answer::NoRoom => Ok(None),
            Answer::Refused(error) | Answer::Lost(error) => Err(error),
        }
    }
}

/// That a block be longer. The result is the offset from which a zeroing pool's block is all zeros.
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
    type Output = usize;

    fn bytes(&self) -> usize {
        self.resize.len - self.old.len()
    }

    fn attempt(&mut self, engine: &Arc<Engine>, ticket: &mut Ticket, waker: MakeWaker<'_>) -> Attempt<Self> {
        // SAFETY: rule 1 (one holder), and the block gets the new span when this is dropped.
        let Some(longer) = unsafe { engine.attempt_resize(ticket, self.resize, waker) }? else { return Ok(None) };
        self.resize.block = longer;
        Ok(Some(engine.begin_use(longer).end().max(self.resize.kept)))
    }

    #[cfg(native)]
    fn demand(&mut self) -> Demand {
        let (key, slot) = self.block.current_lease_mut().map_or((0, None), |lease| (lease.key, lease.begin_resize()));
        // SAFETY: the span is empty.
        unsafe { self.block.replace_span(Span::at(self.resize.block.start, 0)) };
        Demand::Resize { key, len: self.resize.len, kept: self.resize.kept, slot }
    }

    #[cfg(native)]
    fn accept(&mut self, worker: &Arc<Worker>, answer: Answer) -> Attempt<Self> {
        let granted = match answer {
            Answer::NoRoom => return Ok(None),
            Answer::Refused(error) => return Err(error),
            Answer::Granted(grant) => worker.map(&grant).map(|longer| (longer, grant)),
            Answer::Lost(error) => Err(error),
        };
        self.resize.block = Span::at(self.resize.block.start, 0);
        let (longer, grant) = granted?;
        self.resize.block = longer;
        if let Some(lease) = self.block.current_lease_mut() {
            lease.finish_resize(&grant);
        }
        Ok(Some(grant.stale.end().max(self.resize.kept)))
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
    pub(super) fn new(supplier: &'a Supplier, len: usize, shown: usize) -> Self {
        Self::for_goal(supplier, NewBlock { len, shown })
    }
}

impl<'a> Request<'a, LongerBlock<'a>> {
    /// For a block of `supplier` to hold `len` bytes, more than it does. Its first `kept` bytes survive a move.
    pub(super) fn lengthen(supplier: &'a Supplier, block: &'a mut Block, len: usize, kept: usize) -> Self {
        Self::for_goal(
            supplier,
            LongerBlock {
                resize: Resize { block: block.span(), len, kept, is_remote: false },
                old: block.span(),
                block,
            },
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

    /// A worker waits for the owner's answer for `patience`, or without a limit. After that it fails with `TimedOut`.
    #[cfg_attr(not(native), allow(unused_variables))]
    fn attempt(&mut self, waker: MakeWaker<'_>, patience: Option<Duration>) -> Attempt<G> {
        match self.supplier {
            Supplier::Local(engine) => self.goal.attempt(engine, &mut self.ticket, waker),
            #[cfg(native)]
            Supplier::Remote(worker) => {
                let deadline = patience.and_then(|patience| Instant::now().checked_add(patience));
                let answer = worker.attempt(&mut self.ticket, self.goal.demand(), waker, deadline);
                self.goal.accept(worker, answer)
            }
        }
    }

    /// The last try. `when` ends the message of its refusal.
    fn finish(
        mut self,
        patience: Duration,
        kind: ErrorKind,
        when: impl core::fmt::Display,
    ) -> Result<G::Output, Error> {
        match self.attempt(None, Some(patience)) {
            Ok(Some(output)) => Ok(output),
            Ok(None) => {
                let message = format_args!("the pool has no room for {} more bytes {when}", self.goal.bytes());
                Err(Error::new(kind, message).with_budget(self.supplier.budget(Some(Instant::now() + patience))))
            }
            Err(error) if error.kind() == ErrorKind::TimedOut => Err(Error::new(kind, error)),
            Err(error) => Err(error),
        }
    }

    pub(super) fn now(self) -> Result<G::Output, Error> {
        self.finish(UNTIMED_PATIENCE, ErrorKind::Full, "now")
    }

    pub(super) fn wait(mut self, limit: Option<Duration>) -> Result<G::Output, Error> {
        let signal = LazyCell::new(|| Arc::new(Signal::new()));
        let deadline = limit.and_then(|limit| Instant::now().checked_add(limit));
        let time_left = || deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let mut left = limit;
        while left != Some(Duration::ZERO) {
            let patience = left.map(|left| left.max(TIMED_PATIENCE));
            if let Some(output) = self.attempt(Some(&|| signal.clone().into()), patience)? {
                return Ok(output);
            }
            signal.wait(time_left().map(|left| left.min(LONGEST_SLEEP)));
            left = time_left();
        }
        self.finish(TIMED_PATIENCE, ErrorKind::TimedOut, format_args!("after {:?}", limit.unwrap_or_default()))
    }

    /// Never waits for another process.
    pub(super) fn poll(&mut self, context: &mut Context<'_>) -> Poll<Result<G::Output, Error>> {
        match self.supplier {
            Supplier::Local(engine) => {
                let attempt = self.goal.attempt(engine, &mut self.ticket, Some(&|| context.waker().clone()));
                attempt.transpose().map_or(Poll::Pending, Poll::Ready)
            }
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
                worker.cancel(self.ticket);
                if let Some(answer) = self.deferred.take().and_then(|deferred| deferred.end(worker)) {
                    // Nobody is left to hear of a failure.
                    let _ = self.goal.accept(worker, answer);
                }
            }
            _ => {}
        }
    }
}
