//! Admission under the budget, and the queue of requests that wait for room.
//!
//! Whoever makes room sets it aside for the first waiters there and then. So a waiter that is slow to come for its
//! share, such as a future that nobody polls, does not hold up those behind it.
//!
//! Blocks that wait to grow come before all requests for new blocks, and each goes as soon as it fits. They hold
//! memory that comes back only once they have grown, so any other order could deadlock.

use super::state::State;
use crate::os::Span;
use core::task::Waker;
use core::time::Duration;
use std::collections::BTreeMap;
use std::time::Instant;

/// A request's place in the queue. The default is none.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::pool) struct Ticket(pub(in crate::pool) u64);

impl Ticket {
    pub(in crate::pool) fn is_some(self) -> bool {
        self.0 != 0
    }
}

/// Most requests never wait, and so need no waker.
pub(in crate::pool) type MakeWaker<'a> = Option<&'a dyn Fn() -> Waker>;

#[derive(Clone, Copy)]
pub(super) enum Grant {
    Block(Span),
    /// These bytes of the budget. The request's own thread finds pages for them.
    Promise(usize),
    /// For a block that waits to grow: only others that also wait to grow could make room for it.
    Deadlock,
}

enum Answer {
    Yes(Grant),
    /// It fits, but only by evicting costly pages. A block that comes back within this time might avoid that.
    Soon(Duration),
    No,
}

struct Waiter {
    size: usize,
    /// The block that is to grow to `size` bytes. Empty for a new one.
    block: Span,
    waker: Waker,
    since: Instant,
    hold_out_until: Option<Instant>,
}

#[derive(Default)]
pub(super) struct Queue {
    waiting: BTreeMap<Ticket, Waiter>,
    growing: BTreeMap<Ticket, Waiter>,
    granted: BTreeMap<Ticket, Grant>,
    /// Wakers to be woken, and others to be dropped, once the lock is left.
    woken: Vec<Waker>,
    spent: Vec<Waker>,
    /// Whether a request has begun or ceased to wait since the counters were last posted.
    pub(super) has_changed: bool,
    pub(super) waits: u64,
    pub(super) waited: Duration,
}

impl Queue {
    pub(super) fn is_empty(&self) -> bool {
        self.waiting.is_empty() && self.growing.is_empty()
    }

    /// How many requests wait, and for how many bytes.
    pub(super) fn demand(&self) -> (usize, usize) {
        let wanted = self.waiting.values().chain(self.growing.values()).map(|waiter| waiter.size - waiter.block.len());
        (self.waiting.len() + self.growing.len(), wanted.fold(0, usize::saturating_add))
    }

    /// Until when the first waiter, which fits, waits for a place that needs no eviction.
    pub(super) fn hold_out_until(&self) -> Option<Instant> {
        self.waiting.first_key_value()?.1.hold_out_until
    }

    pub(super) fn take_wakers(&mut self) -> (Vec<Waker>, Vec<Waker>) {
        (core::mem::take(&mut self.woken), core::mem::take(&mut self.spent))
    }

    fn leave(&mut self, ticket: Ticket) -> Option<Waker> {
        let waiter = self.waiting.remove(&ticket).or_else(|| self.growing.remove(&ticket))?;
        self.has_changed = true;
        self.waited += waiter.since.elapsed();
        Some(waiter.waker)
    }

    fn grant(&mut self, ticket: Ticket, grant: Grant) {
        let waker = self.leave(ticket);
        self.woken.extend(waker);
        self.granted.insert(ticket, grant);
    }

    /// The answer for a request that has been granted, or that waits and goes on waiting.
    fn resume(&mut self, ticket: &mut Ticket, waker: MakeWaker<'_>) -> Option<Option<Grant>> {
        if let Some(grant) = self.granted.remove(ticket) {
            *ticket = Ticket::default();
            return Some(Some(grant));
        }
        let waiter = self.waiting.get_mut(ticket).or_else(|| self.growing.get_mut(ticket))?;
        self.spent.push(core::mem::replace(&mut waiter.waker, waker?()));
        Some(None)
    }
}

impl State {
    fn admit(&mut self, size: usize, may_hold_out: bool) -> Answer {
        let grant = loop {
            if let Some(block) = self.stock.take_warm(size) {
                self.hits += 1;
                break Grant::Block(block);
            }
            let pages = &mut self.stock.pages;
            let cost = pages.cost(size);
            let fits = pages.has_room_for(cost) && !(self.is_strict && pages.excess(size) > 0);
            let answer = match fits.then(|| pages.hold_out_time(size).filter(|_| may_hold_out)) {
                None => Answer::No,
                Some(Some(hold_out)) => Answer::Soon(hold_out),
                Some(None) => {
                    pages.promised += cost;
                    break Grant::Promise(cost);
                }
            };
            if !self.empty_caches() && !self.stock.halve_spares() {
                return answer;
            }
        };
        self.blocks_out += 1;
        Answer::Yes(grant)
    }

    /// See [`Engine::attempt`](super::Engine::attempt).
    pub(super) fn request(&mut self, ticket: &mut Ticket, size: usize, waker: MakeWaker<'_>) -> Option<Grant> {
        self.note_activity();
        if let Some(answer) = self.queue.resume(ticket, waker) {
            return answer;
        }
        let is_first = self.queue.growing.is_empty()
            && self.queue.waiting.first_key_value().is_none_or(|(first, _)| first == ticket);
        self.cancel(core::mem::take(ticket));
        if is_first && let Answer::Yes(grant) = self.admit(size, waker.is_some()) {
            return Some(grant);
        }
        *ticket = self.enqueue(Span::EMPTY, size, waker?());
        None
    }

    /// The same, for `block` to grow to `size` bytes.
    pub(super) fn request_growth(
        &mut self,
        ticket: &mut Ticket,
        block: Span,
        size: usize,
        waker: MakeWaker<'_>,
    ) -> Option<Grant> {
        self.note_activity();
        if let Some(answer) = self.queue.resume(ticket, waker) {
            return answer;
        }
        self.cancel(core::mem::take(ticket));
        let grant = self.stock.grow_into_spare(block, size).map(Grant::Block);
        grant.or_else(|| self.admit_growth(block, size)).or_else(|| {
            *ticket = self.enqueue(block, size, waker?());
            None
        })
    }

    /// It only promises, since the request may be cancelled before its thread comes for the answer.
    fn admit_growth(&mut self, block: Span, size: usize) -> Option<Grant> {
        loop {
            let cost = self.stock.cost_of_growth(block, size);
            if cost <= self.stock.pages.room() {
                self.stock.pages.promised += cost;
                self.blocks_out += 1;
                return Some(Grant::Promise(cost));
            }
            (self.empty_caches() || self.stock.halve_spares()).then_some(())?;
        }
    }

    fn enqueue(&mut self, block: Span, size: usize, waker: Waker) -> Ticket {
        self.queue.waits += 1;
        self.queue.has_changed = true;
        let (ticket, queue) = (Ticket(self.queue.waits), &mut self.queue);
        let line = if block.is_empty() { &mut queue.waiting } else { &mut queue.growing };
        line.insert(ticket, Waiter { size, block, waker, since: Instant::now(), hold_out_until: None });
        self.must_wake_helper |= self.unfinished_bytes > 0;
        ticket
    }

    pub(super) fn cancel(&mut self, ticket: Ticket) {
        let waker = self.queue.leave(ticket);
        self.queue.spent.extend(waker);
        match self.queue.granted.remove(&ticket) {
            Some(Grant::Block(block)) => self.put(block),
            Some(Grant::Promise(cost)) => self.cancel_promise(cost),
            Some(Grant::Deadlock) | None => {}
        }
    }

    pub(super) fn cancel_promise(&mut self, cost: usize) {
        self.stock.pages.promised -= cost;
        self.blocks_out -= 1;
    }

    /// Grants the growth that fits, and refuses the newest for as long as the rest could never fit. Returns whether
    /// none is left waiting.
    fn serve_growth(&mut self) -> bool {
        let mut left: Vec<_> =
            self.queue.growing.iter().map(|(&ticket, each)| (ticket, each.block, each.size)).collect();
        left.retain(|&(ticket, block, size)| {
            self.admit_growth(block, size).map(|grant| self.queue.grant(ticket, grant)).is_none()
        });
        while let Some(&(newest, ..)) = left.last() {
            let held: usize = left.iter().map(|&(_, block, _)| self.stock.freed_by(block)).sum();
            if left
                .iter()
                .any(|&(_, block, size)| held + self.stock.cost_of_growth(block, size) <= self.stock.pages.limit)
            {
                return false;
            }
            self.queue.grant(newest, Grant::Deadlock);
            left.pop();
        }
        true
    }

    /// Grants what the first waiters ask for, as far as it goes.
    pub(super) fn serve(&mut self) {
        if !self.queue.growing.is_empty() && !self.serve_growth() {
            return;
        }
        while let Some((&ticket, &Waiter { size, hold_out_until, .. })) = self.queue.waiting.first_key_value() {
            match self.admit(size, hold_out_until.is_none_or(|end| Instant::now() < end)) {
                Answer::Yes(grant) => self.queue.grant(ticket, grant),
                Answer::Soon(hold_out) if hold_out_until.is_none() => {
                    let end = Instant::now() + hold_out;
                    self.queue.waiting.entry(ticket).and_modify(|waiter| waiter.hold_out_until = Some(end));
                    self.must_wake_helper = true;
                }
                Answer::Soon(_) | Answer::No => return,
            }
        }
    }
}
