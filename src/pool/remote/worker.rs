//! A shared pool as another process than its owner sees it.

use super::channel::{Answer, Channel, disconnected};
use super::spare_words;
use super::wire::{Call, Demand, Grant, Note, Reply};
use crate::error::Error;
use crate::metrics::{Budget, PoolStats};
use crate::os::{Generation, Span};
use crate::pool::engine::{MakeWaker, Ticket};
use crate::pool::stock::SpareWord;
use crate::pool::token::Token;
use crate::sync::Mutex;
use core::mem::ManuallyDrop;
use std::sync::Arc;
use std::time::Instant;

pub(in crate::pool) struct Worker {
    pub(in crate::pool) generation: Generation,
    /// Never dropped in a forked child, which has neither its threads nor its locks.
    pub(super) channel: ManuallyDrop<Arc<Channel>>,
    /// The indices of the spare words that no lease has.
    free_slots: Mutex<Vec<usize>>,
}

/// A worker's hold on a block. Dropping it gives the block back.
pub(in crate::pool) struct Lease {
    pub(in crate::pool) worker: Arc<Worker>,
    pub(in crate::pool) key: u64,
    pub(in crate::pool) is_zeroing: bool,
    /// The index of its spare word, from the first request to grow until the block is shortened.
    slot: Option<usize>,
    /// Whether the owner has opened that word for the block as it is now.
    can_claim: bool,
    was_shortened: bool,
    /// False once it is left to whoever receives its token.
    goes_back: bool,
}

impl Worker {
    /// Does not wait for the owner. The first call does.
    pub(in crate::pool) fn connect(address: &str) -> Result<Arc<Self>, Error> {
        Ok(Arc::new(Self {
            generation: Generation::current(),
            channel: ManuallyDrop::new(Channel::connect(address)?),
            free_slots: Mutex::new((0..spare_words::COUNT).collect()),
        }))
    }

    /// Waits until the owner has accepted this worker.
    pub(in crate::pool) fn greet(&self) -> Result<(), Error> {
        self.channel.with_turn(|turn| turn.greet())
    }

    fn call(&self, call: Call) -> Reply {
        self.channel.with_turn(|turn| turn.call(call))
    }

    /// This process's addresses for the block of a grant.
    pub(in crate::pool) fn map(&self, grant: &Grant) -> Result<Span, Error> {
        self.channel.greeting().ok_or_else(disconnected)?.file.map(grant.location)
    }

    /// Takes over the new block of a grant.
    pub(in crate::pool) fn accept(self: &Arc<Self>, grant: &Grant) -> Result<(Span, Lease), Error> {
        let (worker, &Grant { key, is_zeroing, .. }) = (self.clone(), grant);
        let lease =
            Lease { worker, key, is_zeroing, slot: None, can_claim: false, was_shortened: false, goes_back: true };
        Ok((self.map(grant)?, lease))
    }

    /// See [`Engine::attempt`](crate::pool::engine::Engine::attempt). It is refused with `TimedOut` if the owner has not
    /// answered by `deadline`.
    pub(in crate::pool) fn attempt(
        &self,
        ticket: &mut Ticket,
        demand: Demand,
        waker: MakeWaker<'_>,
        deadline: Option<Instant>,
    ) -> Answer {
        let answer = self.channel.with_turn_until(deadline, |turn| {
            if deadline.is_some() && matches!(demand, Demand::Resize { .. }) {
                turn.prepare_move()?;
            }
            Ok(turn.attempt(ticket, demand, waker))
        });
        answer.flatten().unwrap_or_else(Answer::Refused)
    }

    pub(in crate::pool) fn cancel(&self, ticket: Ticket) {
        self.channel.cancel(ticket);
    }

    pub(in crate::pool) fn receive(self: &Arc<Self>, token: Token) -> Result<(Span, Lease), Error> {
        self.accept(&Grant::decode(&self.call(Call::Receive(token))?).ok_or_else(disconnected)?)
    }

    fn count(&self, call: Call) -> Result<usize, Error> {
        self.call(call)?.first().map(|&count| count as usize).ok_or_else(disconnected)
    }

    pub(in crate::pool) fn revoke_tokens(&self) -> Result<usize, Error> {
        self.count(Call::RevokeTokens)
    }

    pub(in crate::pool) fn trim(&self) -> Result<usize, Error> {
        self.count(Call::Trim)
    }

    pub(in crate::pool) fn stats(&self) -> Option<PoolStats> {
        crate::layout::stats_from_words(&self.call(Call::Stats).ok()?)
    }

    pub(in crate::pool) fn budget(&self, deadline: Option<Instant>) -> Option<Budget> {
        let reply = self.channel.with_turn_until(deadline, |turn| turn.call(Call::Budget));
        crate::layout::budget_from_words(reply.flatten().ok()?.first_chunk()?)
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if self.generation.is_current() {
            self.channel.close();
            // SAFETY: it is not used again.
            unsafe { ManuallyDrop::drop(&mut self.channel) };
        }
    }
}

impl Lease {
    /// Comes before a request to grow. Returns the slot for that request.
    pub(in crate::pool) fn begin_resize(&mut self) -> Option<usize> {
        self.can_claim = false;
        self.slot = self.slot.or_else(|| self.worker.free_slots.lock().pop());
        self.slot
    }

    pub(in crate::pool) fn finish_resize(&mut self, grant: &Grant) {
        self.can_claim = grant.has_spare;
    }

    pub(in crate::pool) fn may_have_spare(&self) -> bool {
        self.slot.is_some()
    }

    /// Whether the block may be `more` bytes longer from now on, which are whole granules.
    pub(in crate::pool) fn claim_spare(&self, more: usize) -> bool {
        let (Some(slot), Some(greeting)) = (self.slot, self.worker.channel.greeting()) else { return false };
        self.can_claim && SpareWord(greeting.spare_words.word(slot)).claim(more)
    }

    /// Tells the owner something that ends the lending of the spare. The owner hears it before the slot's next use.
    fn give_up_spare_with(&mut self, note: Note) {
        self.worker.channel.send_note(note);
        self.worker.free_slots.lock().extend(self.slot.take());
    }

    /// Gives back the spare, and the part of the block that [`shortened`](crate::pool::engine::shortened) leaves out.
    pub(in crate::pool) fn shorten(&mut self, len: usize) {
        self.was_shortened = true;
        self.give_up_spare_with(Note::Shorten(self.key, len));
    }

    /// Comes before a token is made, whose receiver might otherwise get the block while the owner shortens it.
    pub(in crate::pool) fn wait_until_shortened(&self) -> Result<(), Error> {
        if self.was_shortened { self.worker.call(Call::Ping).map(drop) } else { Ok(()) }
    }

    /// Leaves the block to whoever receives its token. It waits for the owner, so that the token outlives this process.
    pub(in crate::pool) fn mark_delivered(mut self) {
        self.goes_back = false;
        // Without the owner nobody can receive it.
        let _ = self.worker.call(Call::Delivered(self.key));
    }

    /// The same, but the block comes back if the worker ends first.
    #[cfg(feature = "cuda")]
    pub(in crate::pool) fn offer(mut self) {
        self.goes_back = false;
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if self.goes_back && self.worker.generation.is_current() {
            self.give_up_spare_with(Note::Drop(self.key));
        }
    }
}
