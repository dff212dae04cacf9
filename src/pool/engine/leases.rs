//! The blocks of a shared pool that are in another process, or on their way to one.
//!
//! Each is known by a random key, which is good for one hand-over.

use super::{Engine, dropped};
use crate::error::Error;
use crate::os::Span;
use crate::sync::Mutex;
use std::collections::hash_map::{Entry, HashMap};
use std::hash::{BuildHasher, RandomState};
use std::time::Instant;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::pool) enum Holder {
    /// This process, while it delivers the token.
    Owner,
    Worker(u64),
    /// Its token has been delivered, and has not been received.
    Nobody,
}

pub(in crate::pool) struct Leases {
    by_key: HashMap<u64, (Span, Holder)>,
    random: RandomState,
    /// Forked processes share the state of `RandomState`.
    salt: (u32, Instant),
    count: u64,
    is_closed: bool,
}

impl Leases {
    pub(super) fn new() -> Self {
        let salt = (std::process::id(), Instant::now());
        Self { by_key: HashMap::new(), random: RandomState::new(), salt, count: 0, is_closed: false }
    }

    pub(in crate::pool) fn random(&mut self) -> u64 {
        self.count += 1;
        self.random.hash_one((self.salt, self.count))
    }

    /// Returns the key, or `None` once nobody could receive it.
    fn add(&mut self, block: Span, holder: Holder) -> Option<u64> {
        while !self.is_closed {
            let key = self.random();
            if let Entry::Vacant(entry) = self.by_key.entry(key) {
                entry.insert((block, holder));
                return Some(key);
            }
        }
        None
    }

    /// Ends the lease with this key, if there is one and `accept` agrees.
    pub(in crate::pool) fn end(&mut self, key: u64, accept: impl FnOnce(Span, Holder) -> bool) -> Option<Span> {
        let &(block, holder) = self.by_key.get(&key)?;
        accept(block, holder).then(|| self.by_key.remove(&key)).map(|_| block)
    }

    /// The block of the lease with this key, if `holder` has it.
    pub(in crate::pool) fn block_mut(&mut self, key: u64, holder: Holder) -> Option<&mut Span> {
        self.by_key.get_mut(&key).filter(|(_, current)| *current == holder).map(|(block, _)| block)
    }

    /// The block no longer comes back when `holder` dies. The receiver may have been faster.
    pub(in crate::pool) fn mark_delivered(&mut self, key: u64, holder: Holder) {
        if let Some((_, current)) = self.by_key.get_mut(&key).filter(|(_, current)| *current == holder) {
            *current = Holder::Nobody;
        }
    }

    fn end_all(&mut self, holder: Holder) -> Vec<Span> {
        self.by_key.extract_if(|_, (_, current)| *current == holder).map(|(_, (block, _))| block).collect()
    }

    /// Forgets every lease, and returns how many there were.
    fn close(&mut self) -> usize {
        self.is_closed = true;
        self.by_key.drain().count()
    }
}

impl Engine {
    pub(in crate::pool) fn leases(&self) -> Result<&Mutex<Leases>, Error> {
        self.leases.as_ref().ok_or_else(|| Error::invalid("only a shared pool passes buffers between processes"))
    }

    /// Makes a lease of `block`, and returns its key. After a failure the block is back in the pool.
    ///
    /// # Safety
    /// The caller gives up `block`, which this engine has handed out.
    pub(in crate::pool) unsafe fn lend(&self, block: Span, holder: Holder) -> Result<u64, Error> {
        let key = self.leases().and_then(|leases| leases.lock().add(block, holder).ok_or_else(dropped));
        key.inspect_err(|_| self.update(|state| state.put(block)))
    }

    /// Ends a lease that `holder` has, and that it has no more use for.
    pub(in crate::pool) fn take_back(&self, key: u64, holder: Holder) {
        let ended = self.leases.as_ref().and_then(|leases| leases.lock().end(key, |_, current| current == holder));
        self.update(|state| ended.map(|block| state.put(block)));
    }

    /// Forgets the blocks that other processes hold, and makes no more leases.
    pub(super) fn abandon_leases(&self) {
        let abandoned = self.leases.as_ref().map_or(0, |leases| leases.lock().close());
        self.state.lock().blocks_out -= abandoned;
    }

    /// Ends all of `holder`'s leases, and returns how many.
    pub(in crate::pool) fn take_back_all(&self, holder: Holder) -> usize {
        let ended = self.leases.as_ref().map_or_else(Vec::new, |leases| leases.lock().end_all(holder));
        self.update(|state| ended.iter().for_each(|&block| state.put(block)));
        ended.len()
    }
}
