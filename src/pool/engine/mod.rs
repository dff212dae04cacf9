//! A pool in the process that made it: its stock and its source, the budget, and the threads that use them.
//!
//! Two locks, taken in this order: `source` is held across system calls, by one growth or sweep at a time, and `state`
//! never is. Wakers and fences are foreign code, and run under neither.

mod cache;
mod grow;
#[cfg(native)]
mod leases;
mod queue;
mod reclaim;
mod relocate;
mod resize;
mod state;

#[cfg(native)]
pub(super) use leases::Holder;
pub(super) use queue::{MakeWaker, Ticket};
pub use reclaim::Unfinished;
pub(super) use resize::Resize;
#[cfg(native)]
pub(super) use resize::shortened;

use super::source::{Source, Traits};
use super::stock::{Stale, classes};
use crate::error::{Error, ErrorKind};
use crate::metrics::{Budget, PoolStats};
use crate::os::{Generation, Span};
use crate::sync::{Mutex, Signal, plain};
use crate::watch::Origin;
use core::time::Duration;
use crossbeam_utils::CachePadded;
use queue::Grant;
use state::State;
use std::panic::catch_unwind;
use std::sync::Arc;

/// Stands for no budget, and keeps sums of sizes far from overflow.
pub(super) const UNLIMITED: usize = 1 << if usize::BITS < 64 { 30 } else { 56 };

#[derive(Clone, Copy)]
pub(super) struct Config {
    pub(super) budget: usize,
    pub(super) idle_time: Duration,
    /// Whether the processor clears what a new buffer shows of earlier ones.
    pub(super) is_zeroing: bool,
    /// Whether a request that fits no segment is refused unless the budget has room for another.
    pub(super) is_strict: bool,
    /// Whether its blocks can be passed to other processes.
    #[cfg(native)]
    pub(super) is_shared: bool,
}

impl Config {
    pub(super) fn new(budget: usize, idle_time: Duration, is_zeroing: bool) -> Self {
        Self {
            budget,
            idle_time,
            is_zeroing,
            is_strict: false,
            #[cfg(native)]
            is_shared: false,
        }
    }
}

pub(super) struct Engine {
    pub(super) config: Config,
    pub(super) generation: Generation,
    pub(super) origin: Origin,
    /// For a shared pool.
    #[cfg(native)]
    leases: Option<Mutex<leases::Leases>>,
    traits: Traits,
    /// `None` once the engine has ended.
    source: CachePadded<Mutex<Option<Box<dyn Source>>>>,
    state: CachePadded<Mutex<State>>,
    /// Whether `state` may list unfinished blocks.
    has_unfinished: plain::AtomicBool,
    /// Whether the stock may have a spare, which a block that is frozen has to give back.
    may_have_spares: plain::AtomicBool,
    helper_signal: Signal,
}

fn dropped() -> Error {
    Error::new(ErrorKind::Disconnected, "the shared pool has been dropped")
}

impl Engine {
    /// It lives until [`Self::close`], and until no block is out.
    pub(super) fn new(source: Box<dyn Source>, config: Config) -> Arc<Self> {
        let traits = source.traits();
        let engine = Arc::new(Self {
            config,
            generation: Generation::current(),
            origin: source.origin(),
            #[cfg(native)]
            leases: config.is_shared.then(|| Mutex::new(leases::Leases::new())),
            traits,
            source: Mutex::new(Some(source)).into(),
            state: Mutex::new(State::new(traits, config)).into(),
            has_unfinished: plain::AtomicBool::new(false),
            may_have_spares: plain::AtomicBool::new(false),
            helper_signal: Signal::new(),
        });
        engine.state.lock().keep_alive = Some(engine.clone());
        engine
    }

    /// Changes the state, and then does what the change calls for. The caller holds no lock.
    fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        if !state.unreachable_caches.is_empty() {
            state.recover_caches();
        }
        let result = change(&mut state);
        state.serve();
        state.sample_peak();
        if state.is_watching_queue && state.queue.has_changed {
            (state.is_watching_queue, state.must_wake_helper) = (false, true);
        }
        let must_wake_helper = core::mem::take(&mut state.must_wake_helper);
        let (woken, spent) = state.queue.take_wakers();
        let keep_alive = if state.is_closed && state.blocks_out == 0 { state.keep_alive.take() } else { None };
        drop(state);
        if must_wake_helper {
            self.helper_signal.raise();
        }
        if keep_alive.is_some() {
            self.end();
        }
        // One waker's panic must not stop the others, or leave our caller's block half changed.
        spent.into_iter().for_each(|waker| drop(catch_unwind(|| drop(waker))));
        woken.into_iter().for_each(|waker| drop(catch_unwind(|| waker.wake())));
        result
    }

    /// The size of the block for `len` bytes.
    fn size_for(&self, len: usize) -> Result<usize, Error> {
        match self.config.budget {
            budget if len <= budget => Ok(classes::round_up(len.max(1).next_multiple_of(self.traits.align))),
            UNLIMITED => Err(Error::new(ErrorKind::OutOfMemory, format_args!("no memory holds {len} bytes"))),
            budget => {
                let message = format_args!("a request for {len} bytes is above the pool's budget of {budget} bytes");
                Err(Error::new(ErrorKind::OverBudget, message))
            }
        }
    }

    /// A block from this thread's cache, if one is at hand.
    #[inline(always)]
    pub(super) fn take_cached(&self, len: usize) -> Option<Span> {
        let class = classes::class_of(len).filter(|_| len <= self.config.budget)?;
        cache::pop(self, class).map(|start| Span::at(start, classes::size_of(class)))
    }

    /// Tries for a block. With `waker`, a request that gets none keeps its place in the queue, under `ticket`, and is
    /// woken when it is worth trying again. Without, this is its last try.
    pub(super) fn attempt(&self, ticket: &mut Ticket, len: usize, waker: MakeWaker<'_>) -> Result<Option<Span>, Error> {
        let size = self.size_for(len)?;
        self.collect_finished(false);
        let cache = self.cache_for(size);
        let grant = self.update(|state| {
            let grant = state.request(ticket, size, waker);
            if let (Some(Grant::Block(_)), Some((cache, class))) = (grant, &cache) {
                state.refill(cache, *class);
            }
            grant
        });
        match grant {
            None => Ok(None),
            Some(Grant::Block(span)) => {
                self.shed_excess();
                Ok(Some(span))
            }
            Some(Grant::Promise(_)) => self.grow(size).map(Some),
            Some(Grant::Deadlock) => unreachable!("only growth is refused in the queue"),
        }
    }

    /// Returns the parts of a block that have to be cleared. It has to be called for every block that an attempt returns,
    /// before that goes back: from then on its bytes no longer count as zeros.
    pub(super) fn begin_use(&self, block: Span) -> Stale {
        if self.config.is_zeroing { self.state.lock().stock.zeros.remove(block) } else { Stale::default() }
    }

    /// Ends a request, and takes back what was set aside for it.
    pub(super) fn cancel(&self, ticket: Ticket) {
        self.update(|state| state.cancel(ticket));
    }

    fn cache_for(&self, size: usize) -> Option<(Arc<cache::Cache>, usize)> {
        // The caches know the host's alignment only.
        let class = classes::class_of(size).filter(|_| self.traits.align == Traits::HOST_ALIGN)?;
        Some((cache::own(self)?, class))
    }

    /// Takes back a block into this thread's cache, if there is room. After that the engine may be gone at any time.
    ///
    /// # Safety
    /// The caller gives up `block`, which `engine` has handed out.
    #[inline(always)]
    pub(super) unsafe fn put_cached(engine: *const Self, block: Span) -> bool {
        classes::class_of(block.len()).is_some_and(|class| cache::push(engine, class, block))
    }

    /// # Safety
    /// The caller gives up `block`, which this engine has handed out.
    pub(super) unsafe fn put(&self, block: Span) {
        let cache = self.cache_for(block.len());
        self.update(|state| match &cache {
            Some((cache, class)) if state.may_cache() => state.spill(cache, *class, block),
            _ => state.put(block),
        });
    }

    pub(super) fn stats(&self) -> PoolStats {
        self.collect_finished(true);
        self.update(State::stats)
    }

    pub(super) fn budget(&self) -> Option<Budget> {
        self.collect_finished(true);
        self.update(State::budget)
    }

    /// Whether `address` lies in this pool's memory.
    #[cfg(feature = "allocator-api2")]
    pub(super) fn contains(&self, address: usize) -> bool {
        self.state.lock().stock.pages.contains(address)
    }

    /// For the last handle. Blocks that other processes hold stay theirs for good.
    pub(super) fn close(&self) {
        #[cfg(native)]
        self.abandon_leases();
        self.update(|state| {
            state.is_closed = true;
            state.must_wake_helper = true;
            state.empty_caches();
        });
        self.trim();
    }

    /// Checks the accounts of an engine at rest, with empty caches, and returns its idle and its released extents.
    #[cfg(all(native, any(test, fuzzing)))]
    pub(super) fn scan(&self, blocks_out: usize) -> (Vec<Span>, Vec<Span>) {
        let state = self.state.lock();
        assert_eq!((state.blocks_out, state.stock.pages.promised), (blocks_out, 0));
        state.stock.pages.scan()
    }

    fn end(&self) {
        // Dropping a shared source would leave its idle pages to the workers that are still there.
        self.sweep(0);
        let source = self.source.lock().take();
        drop(source);
        let helper = self.state.lock().helper.take();
        self.helper_signal.raise();
        drop(helper);
    }
}
