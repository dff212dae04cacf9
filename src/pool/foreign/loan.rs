//! A block that goes back only when nobody can be using it any more: no stream, and no forked child.

use super::heirs::{self, Claim, Heir};
use crate::cuda::Horizon;
use crate::pool::Token;
use crate::pool::block::Block;
use crate::pool::engine::Unfinished;
use std::sync::Arc;

/// A pool's bytes, as an address.
pub struct Loan {
    /// Taken when the loan ends.
    block: Option<Block>,
    len: usize,
    is_for_cuda: bool,
    /// For shared memory.
    claim: Option<Claim>,
}

/// All who may be using a block.
pub(super) struct Users {
    work: Work,
    heirs: Vec<Arc<Heir>>,
}

enum Work {
    None,
    Until(Horizon),
    /// The driver has refused a fence so far.
    Unknown,
}

impl Users {
    /// Gives `block` back after them.
    pub(super) fn outlast(block: Block, is_for_cuda: bool, heirs: Vec<Arc<Heir>>) {
        let mut users = Self { work: if is_for_cuda { Work::Unknown } else { Work::None }, heirs };
        match users.has_finished() {
            true => {}
            // A worker has no engine to wait in, and no loan that CUDA uses.
            false if block.is_leased() => heirs::hold(block, users.heirs),
            false => block.drop_after(Box::new(users)),
        }
    }
}

impl Unfinished for Users {
    fn has_finished(&mut self) -> bool {
        if let Work::Unknown = self.work {
            self.work = Horizon::now().map_or(Work::Unknown, Work::Until);
        }
        if matches!(&self.work, Work::Until(horizon) if horizon.is_passed()) {
            self.work = Work::None;
        }
        self.heirs.retain(|heir| !heir.is_gone());
        matches!(self.work, Work::None) && self.heirs.is_empty()
    }

    fn may_linger(&self) -> bool {
        matches!(self.work, Work::Unknown) || !self.heirs.is_empty()
    }
}

impl Loan {
    pub(super) fn new(block: Block, len: usize, is_for_cuda: bool, is_shared: bool) -> Self {
        Self { block: Some(block), len, is_for_cuda, claim: is_shared.then(Claim::new) }
    }

    /// Where it starts, on the host or on the device.
    pub fn address(&self) -> usize {
        self.block.as_ref().map_or(0, |block| block.span().start)
    }

    /// In bytes.
    pub fn size(&self) -> usize {
        self.len
    }

    /// Leaves a worker's loan to whoever receives the token. If the worker ends first, or drops its [`Lender`], the
    /// memory comes back and the token is stale. `None` in any other process.
    ///
    /// [`Lender`]: super::Lender
    pub fn offer(mut self) -> Option<Token> {
        self.block.take_if(|block| block.is_leased())?.offer(self.len)
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        // A block that a child has inherited is its parent's business.
        if let Some(block) = self.block.take().filter(|block| block.supplier().is_ok()) {
            Users::outlast(block, self.is_for_cuda, self.claim.as_ref().map_or_else(Vec::new, Claim::living_heirs));
        }
    }
}
