//! A block that goes back only when nobody can be using it any more: no stream, and no forked child.

use super::all_devices::AllDevicesFence;
use super::children::{self, ForkWatch, ForkedChild};
use millpond::__private::lending::{RawBlock, Unfinished};
use millpond::Token;
use std::sync::Arc;

/// A pool's bytes, as an address. Dropping it makes no call to the CUDA driver.
pub struct Loan {
    /// Taken when the loan ends.
    block: Option<RawBlock>,
    len: usize,
    is_for_cuda: bool,
    /// For shared memory.
    watch: Option<ForkWatch>,
}

/// All who may be using a block.
struct Users {
    device_work: Option<AllDevicesFence>,
    children: Vec<Arc<ForkedChild>>,
}

impl Unfinished for Users {
    fn has_finished(&mut self) -> bool {
        self.device_work.take_if(|fence| fence.is_passed());
        self.children.retain(|child| !child.is_gone());
        self.device_work.is_none() && self.children.is_empty()
    }

    fn may_linger(&self) -> bool {
        !self.children.is_empty()
    }
}

impl Loan {
    pub(super) fn new(block: RawBlock, len: usize, is_for_cuda: bool, is_shared: bool) -> Self {
        Self { block: Some(block), len, is_for_cuda, watch: is_shared.then(ForkWatch::new) }
    }

    /// Where it starts, on the host or on the device.
    pub fn address(&self) -> usize {
        self.block.as_ref().map_or(0, |block| block.addresses().start)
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
        // A block that a child has inherited still belongs to its parent.
        let Some(block) = self.block.take().filter(|block| !block.is_inherited()) else { return };
        let children = self.watch.as_ref().map_or_else(Vec::new, ForkWatch::living_children);
        match self.is_for_cuda.then(AllDevicesFence::new) {
            None if children.is_empty() => {}
            // A worker has no engine to wait in, and no loan that CUDA uses.
            _ if block.is_leased() => children::hold(block, children),
            device_work => block.drop_after(Box::new(Users { device_work, children })),
        }
    }
}
