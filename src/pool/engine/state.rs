//! All that the engine's short lock guards.

use super::cache::Cache;
use super::queue::Queue;
use super::{Config, UNLIMITED, Unfinished};
use crate::metrics::{Budget, PoolStats, Stats, Usage};
use crate::os::Span;
use crate::os::thread::Thread;
use crate::pool::source::Traits;
use crate::pool::stock::Stock;
use std::collections::VecDeque;
use std::sync::Arc;

pub(super) struct State {
    pub(super) stock: Stock,
    pub(super) queue: Queue,
    budget: usize,
    pub(super) is_strict: bool,
    /// The threads' caches that are open. The others are empty.
    pub(super) caches: Vec<Arc<Cache>>,
    /// Caches that were closed without the fence, and may hold blocks.
    pub(super) unreachable_caches: Vec<Arc<Cache>>,
    /// Whether the kernel has the fence that closing a cache needs.
    pub(super) can_close_caches: bool,
    /// Dropped blocks that something still uses, oldest first.
    pub(super) unfinished: VecDeque<(Span, Box<dyn Unfinished>)>,
    /// The same, where that may last. They are looked at less often.
    pub(super) lingering: Vec<(Span, Box<dyn Unfinished>)>,
    /// Of both.
    pub(super) unfinished_bytes: usize,
    /// Blocks that are not in the stock, and promises of blocks.
    pub(super) blocks_out: usize,
    pub(super) hits: u64,
    pub(super) misses: u64,
    peak: Usage,
    /// The tick at which a block last came or went.
    pub(super) busy_at: u32,
    /// Whether the helper has stopped ticking.
    pub(super) is_helper_asleep: bool,
    /// Whether the helper has to look at the state again.
    pub(super) must_wake_helper: bool,
    /// Whether the helper is to be woken when the queue has changed: it has a board, and no post is planned.
    pub(super) is_watching_queue: bool,
    pub(super) helper: Option<Thread>,
    pub(super) is_closed: bool,
    /// Rule 2 (the engine outlives its blocks).
    pub(super) keep_alive: Option<Arc<super::Engine>>,
}

impl State {
    pub(super) fn new(traits: Traits, Config { budget, is_strict, .. }: Config) -> Self {
        Self {
            stock: Stock::new(traits, budget),
            queue: Queue::default(),
            budget,
            is_strict,
            caches: Vec::new(),
            unreachable_caches: Vec::new(),
            can_close_caches: false,
            unfinished: VecDeque::new(),
            lingering: Vec::new(),
            unfinished_bytes: 0,
            blocks_out: 0,
            hits: 0,
            misses: 0,
            peak: Usage::ZERO,
            busy_at: 0,
            is_helper_asleep: true,
            must_wake_helper: false,
            is_watching_queue: false,
            helper: None,
            is_closed: false,
            keep_alive: None,
        }
    }

    pub(super) fn note_activity(&mut self) {
        self.busy_at = self.stock.pages.now;
        self.must_wake_helper |= core::mem::take(&mut self.is_helper_asleep);
    }

    pub(super) fn put(&mut self, block: Span) {
        self.note_activity();
        self.blocks_out -= 1;
        self.stock.put(block);
    }

    /// Blocks in open caches count as live.
    pub(super) fn usage(&self) -> Usage {
        self.stock.usage(self.unfinished_bytes)
    }

    pub(super) fn sample_peak(&mut self) {
        self.peak = self.peak.max(self.usage());
    }

    pub(super) fn stats(&mut self) -> PoolStats {
        self.close_caches();
        self.sample_peak();
        let memory = Stats::new(self.usage(), self.peak, &self.stock.class_stats());
        let (hits, misses, waits, waited) = (self.hits, self.misses, self.queue.waits, self.queue.waited);
        PoolStats { memory, hits, misses, waits, waited, budget: self.budget() }
    }

    pub(super) fn budget(&mut self) -> Option<Budget> {
        let limit = Some(self.budget).filter(|&budget| budget != UNLIMITED)?;
        self.empty_caches();
        let room = (self.stock.pages.room() + self.stock.spare_bytes()).min(limit);
        let (waiting, wanted) = self.queue.demand();
        Some(Budget { limit, room, waiting, wanted })
    }
}
