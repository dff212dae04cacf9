//! Admission under the budget, and the queue of requests that wait for room.
//!
//! Whoever makes room sets it aside for the first waiters there and then. So a waiter that is slow to come for its
//! share, such as a future that nobody polls, does not hold up those behind it.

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
}

enum Answer {
    Yes(Grant),
    /// It fits, but only by evicting costly pages. A block that comes back within this time might avoid that.
    Soon(Duration),
    No,
}

struct Waiter {
    size: usize,
    waker: Waker,
    since: Instant,
    hold_out_until: Option<Instant>,
}

#[derive(Default)]
pub(super) struct Queue {
    waiting: BTreeMap<Ticket, Waiter>,
    granted: BTreeMap<Ticket, Grant>,
    /// Wakers to be woken, and others to be dropped, once the lock is left.
    woken: Vec<Waker>,
    spent: Vec<Waker>,
    pub(super) waits: u64,
    pub(super) waited: Duration,
}

impl Queue {
    pub(super) fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    /// Until when the first waiter, which fits, waits for a place that needs no eviction.
    pub(super) fn hold_out_until(&self) -> Option<Instant> {
        self.waiting.first_key_value()?.1.hold_out_until
    }

    pub(super) fn take_wakers(&mut self) -> (Vec<Waker>, Vec<Waker>) {
        (core::mem::take(&mut self.woken), core::mem::take(&mut self.spent))
    }

    fn leave(&mut self, ticket: Ticket) -> Option<Waker> {
        let waiter = self.waiting.remove(&ticket)?;
        self.waited += waiter.since.elapsed();
        Some(waiter.waker)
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
            let fits = pages.has_room_for(cost) && !(self.is_strict && pages.would_pass_budget(size));
            let answer = match fits.then(|| pages.hold_out_time(size).filter(|_| may_hold_out)) {
                None => Answer::No,
                Some(Some(hold_out)) => Answer::Soon(hold_out),
                Some(None) => {
                    pages.promised += cost;
                    break Grant::Promise(cost);
                }
            };
            if !self.empty_caches() {
                return answer;
            }
        };
        self.blocks_out += 1;
        Answer::Yes(grant)
    }

    /// See [`Engine::attempt`](super::Engine::attempt).
    pub(super) fn request(&mut self, ticket: &mut Ticket, size: usize, waker: MakeWaker<'_>) -> Option<Grant> {
        self.note_activity();
        if let Some(grant) = self.queue.granted.remove(ticket) {
            *ticket = Ticket::default();
            return Some(grant);
        }
        if let (Some(waiter), Some(waker)) = (self.queue.waiting.get_mut(ticket), waker) {
            self.queue.spent.push(core::mem::replace(&mut waiter.waker, waker()));
            return None;
        }
        let is_first = self.queue.waiting.first_key_value().is_none_or(|(first, _)| first == ticket);
        self.cancel(core::mem::take(ticket));
        if is_first && let Answer::Yes(grant) = self.admit(size, waker.is_some()) {
            return Some(grant);
        }
        let waiter = Waiter { size, waker: waker?(), since: Instant::now(), hold_out_until: None };
        self.queue.waits += 1;
        *ticket = Ticket(self.queue.waits);
        self.queue.waiting.insert(*ticket, waiter);
        self.must_wake_helper |= self.unfinished_bytes > 0;
        None
    }

    pub(super) fn cancel(&mut self, ticket: Ticket) {
        let waker = self.queue.leave(ticket);
        self.queue.spent.extend(waker);
        match self.queue.granted.remove(&ticket) {
            Some(Grant::Block(block)) => self.put(block),
            Some(Grant::Promise(cost)) => self.cancel_promise(cost),
            None => {}
        }
    }

    pub(super) fn cancel_promise(&mut self, cost: usize) {
        self.stock.pages.promised -= cost;
        self.blocks_out -= 1;
    }

    /// Grants what the first waiters ask for, as far as it goes.
    pub(super) fn serve(&mut self) {
        while let Some((&ticket, &Waiter { size, hold_out_until, .. })) = self.queue.waiting.first_key_value() {
            match self.admit(size, hold_out_until.is_none_or(|end| Instant::now() < end)) {
                Answer::Yes(grant) => {
                    let waker = self.queue.leave(ticket);
                    self.queue.woken.extend(waker);
                    self.queue.granted.insert(ticket, grant);
                }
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
