//! A span of a pool's memory that goes back when it is dropped, and where such spans come from.

use super::engine::{Engine, Holder, Unfinished};
use super::remote::{Lease, Token, Worker};
use crate::error::Error;
use crate::os::Span;
use core::mem::ManuallyDrop;
use std::sync::Arc;

#[derive(Clone)]
pub(super) enum Supplier {
    Local(Arc<Engine>),
    Remote(Arc<Worker>),
}

/// A block that a forked child has inherited stays its parent's: the child's copy never goes back.
pub struct Block {
    pub(super) span: Span,
    /// From `Arc::as_ptr`, but not counted: rule 2 (the engine outlives its blocks). Null with a lease.
    engine: *const Engine,
    lease: Option<Box<Lease>>,
}

// SAFETY: the pointer stands for a shared reference to an engine, which any thread may use.
unsafe impl Send for Block where Engine: Sync {}
// SAFETY: as above.
unsafe impl Sync for Block where Engine: Sync {}

impl Supplier {
    /// The block that `token` names, and the length of its buffer.
    pub(super) fn receive(&self, token: Token) -> Result<(Block, usize), Error> {
        let block = match self {
            // SAFETY: redeeming the token has made the block ours.
            Self::Local(engine) => unsafe { Block::local(engine, token.redeem(engine)?) },
            Self::Remote(worker) => Block::leased(worker.receive(token)?),
        };
        let len = token.buffer_len().min(block.span.len());
        Ok((block, len))
    }
}

impl Block {
    /// # Safety
    /// `engine` has handed out `span`, and the caller gives it to the block.
    #[inline(always)]
    pub(super) unsafe fn local(engine: &Arc<Engine>, span: Span) -> Self {
        Self { span, engine: Arc::as_ptr(engine), lease: None }
    }

    pub(super) fn leased((span, lease): (Span, Lease)) -> Self {
        Self { span, engine: core::ptr::null(), lease: Some(Box::new(lease)) }
    }

    /// Its engine, if that is in this process.
    #[inline(always)]
    fn engine(&self) -> Option<&Engine> {
        // SAFETY: rule 2 (the engine outlives its blocks).
        unsafe { self.engine.as_ref() }.filter(|engine| engine.generation.is_current())
    }

    /// The same, for calls that may outlast the block.
    fn counted_engine(&self) -> Option<Arc<Engine>> {
        // SAFETY: rule 2 (the engine outlives its blocks), and the borrowed count is never given up.
        self.engine().map(|_| Arc::clone(&ManuallyDrop::new(unsafe { Arc::from_raw(self.engine) })))
    }

    pub(super) fn supplier(&self) -> Result<Supplier, Error> {
        let lease = self.lease.as_ref().filter(|lease| lease.worker.generation.is_current());
        let supplier =
            self.counted_engine().map(Supplier::Local).or_else(|| Some(Supplier::Remote(lease?.worker.clone())));
        supplier.ok_or_else(|| Error::invalid("the buffer belongs to the process that this one was forked from"))
    }

    /// Gives back the whole granules beyond `len` bytes, where the pool is this process's.
    pub(super) fn shorten(&mut self, len: usize) {
        if let Some(engine) = self.engine() {
            // SAFETY: rule 1 (one holder), and the span is replaced.
            self.span = unsafe { engine.shorten(self.span, len) };
        }
    }

    /// Makes it hold `len` bytes, more than it does, if that needs no move.
    pub(super) fn lengthen(&mut self, len: usize) -> bool {
        // SAFETY: rule 1 (one holder), and the span is replaced.
        let longer = self.engine().and_then(|engine| unsafe { engine.lengthen(self.span, len) });
        longer.map(|span| self.span = span).is_some()
    }

    /// Gives the block back once `work` has finished, without waiting for that unless it is leased.
    #[cfg_attr(not(feature = "cuda"), allow(dead_code))]
    pub(super) fn drop_after(mut self, mut work: Box<dyn Unfinished>) {
        if let Some(engine) = self.counted_engine() {
            self.engine = core::ptr::null();
            // SAFETY: rule 1 (one holder). Without its engine the block gives nothing back again.
            return unsafe { engine.put_after(self.span, work) };
        }
        while self.supplier().is_ok() && !work.has_finished() {
            std::thread::yield_now();
        }
    }

    /// See [`Buffer::send`](super::Buffer::send).
    pub(super) fn send<T, E: From<Error>>(
        mut self,
        len: usize,
        deliver: impl FnOnce(Token) -> Result<T, E>,
    ) -> Result<T, E> {
        let Supplier::Local(engine) = self.supplier()? else {
            let lease = self.lease.take().expect("a worker's block is leased");
            return deliver(Token::new(lease.key, len)).inspect(|_| lease.mark_delivered());
        };
        self.engine = core::ptr::null();
        // SAFETY: rule 1 (one holder). Without its engine the block gives nothing back again.
        let parcel = Parcel { key: unsafe { engine.lend(self.span, Holder::Owner) }?, engine: &engine };
        let delivered = deliver(Token::new(parcel.key, len))?;
        engine.leases()?.lock().mark_delivered(parcel.key, Holder::Owner);
        Ok(delivered)
    }

    #[cold]
    #[inline(never)]
    fn drop_slowly(&mut self) {
        if let Some(engine) = self.counted_engine() {
            // SAFETY: rule 1 (one holder), and the block is going.
            unsafe { engine.put(self.span) };
        }
    }
}

impl Drop for Block {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: rule 1 (one holder), and the block is going.
        if self.engine().is_some() && !unsafe { Engine::put_cached(self.engine, self.span) } {
            self.drop_slowly();
        }
    }
}

/// Takes back a block that the owner set out to send, unless its token was delivered or received.
struct Parcel<'a> {
    engine: &'a Engine,
    key: u64,
}

impl Drop for Parcel<'_> {
    fn drop(&mut self) {
        self.engine.take_back(self.key, Holder::Owner);
    }
}
