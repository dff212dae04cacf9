//! A shared pool as another process than its owner sees it.

use super::channel::{Answer, Channel, disconnected};
use super::wire::{self, Call, Demand, Reply};
use crate::error::Error;
use crate::metrics::{Budget, PoolStats};
use crate::os::{Generation, Span};
use crate::pool::engine::{MakeWaker, Ticket};
use crate::pool::token::Token;
use core::mem::ManuallyDrop;
use std::sync::Arc;

pub(in crate::pool) struct Worker {
    pub(in crate::pool) generation: Generation,
    /// Never dropped in a forked child, which has neither its threads nor its locks.
    pub(super) channel: ManuallyDrop<Arc<Channel>>,
}

/// A worker's hold on a block. Dropping it gives the block back.
pub(in crate::pool) struct Lease {
    pub(in crate::pool) worker: Arc<Worker>,
    pub(in crate::pool) key: u64,
    /// What the owner is told when this is dropped.
    last_call: Option<Call>,
}

impl Worker {
    /// Does not wait for the owner. The first call does.
    pub(in crate::pool) fn connect(address: &str) -> Result<Arc<Self>, Error> {
        Ok(Arc::new(Self { generation: Generation::current(), channel: ManuallyDrop::new(Channel::connect(address)?) }))
    }

    /// Waits until the owner has accepted this worker.
    pub(in crate::pool) fn greet(&self) -> Result<(), Error> {
        self.channel.with_turn(|turn| turn.greet())
    }

    fn call(&self, call: Call) -> Reply {
        self.channel.with_turn(|turn| turn.call(call))
    }

    /// This process's addresses for the block of a grant.
    pub(in crate::pool) fn map(&self, grant: &[u64]) -> Result<Span, Error> {
        let (greeting, (_, location)) =
            self.channel.greeting().zip(wire::decode_grant(grant)).ok_or_else(disconnected)?;
        greeting.file.map(location)
    }

    /// Takes over the new block of a grant.
    pub(in crate::pool) fn accept(self: &Arc<Self>, grant: &[u64]) -> Result<(Span, Lease), Error> {
        let (key, _) = wire::decode_grant(grant).ok_or_else(disconnected)?;
        let lease = Lease { worker: self.clone(), key, last_call: Some(Call::Drop(key)) };
        Ok((self.map(grant)?, lease))
    }

    /// See [`Engine::attempt`](crate::pool::engine::Engine::attempt).
    pub(in crate::pool) fn attempt(&self, ticket: &mut Ticket, demand: Demand, waker: MakeWaker<'_>) -> Answer {
        self.channel.with_turn(|turn| turn.attempt(ticket, demand, waker))
    }

    pub(in crate::pool) fn cancel(&self, ticket: Ticket) {
        self.channel.with_turn(|turn| turn.cancel(ticket));
    }

    pub(in crate::pool) fn receive(self: &Arc<Self>, token: Token) -> Result<(Span, Lease), Error> {
        self.accept(&self.call(Call::Receive(token))?)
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

    pub(in crate::pool) fn budget(&self) -> Option<Budget> {
        crate::layout::budget_from_words(self.call(Call::Budget).ok()?.first_chunk()?)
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
    /// Gives back the part of the block that [`shortened`](crate::pool::engine::shortened) leaves out.
    pub(in crate::pool) fn shorten(&self, len: usize) {
        // After a failure that part goes back with the rest.
        let _ = self.worker.call(Call::Shorten(self.key, len));
    }

    /// Leaves the block to whoever receives its token.
    pub(in crate::pool) fn mark_delivered(mut self) {
        self.last_call = Some(Call::Delivered(self.key));
    }

    /// The same, but the block comes back if the worker ends first.
    #[cfg(feature = "cuda")]
    pub(in crate::pool) fn offer(mut self) {
        self.last_call = None;
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some(call) = self.last_call.filter(|_| self.worker.generation.is_current()) {
            // Without the owner there is nobody to give it to.
            let _ = self.worker.call(call);
        }
    }
}
