//! A worker's blocks, and passing blocks between the processes of a shared pool.

use super::{Block, LEASED, Supplier};
use crate::error::Error;
use crate::os::Span;
use crate::pool::engine::{Engine, Holder, shortened};
use crate::pool::remote::Lease;
use crate::pool::token::Token;
use crate::sampling;
use crate::space::GRANULE;
use core::ptr::NonNull;

/// A block is `Send` and `Sync`, so its lease has to be.
const _: () = {
    const fn is_thread_safe<T: Send + Sync>() {}
    is_thread_safe::<Lease>();
};

impl Supplier {
    /// The block that `token` names, and the length of its buffer.
    pub(in crate::pool) fn receive(&self, token: Token) -> Result<(Block, usize), Error> {
        let block = match self {
            // SAFETY: redeeming the token has made the block ours.
            Self::Local(engine) => unsafe { Block::local(engine, token.redeem(engine)?) },
            Self::Remote(worker) => Block::leased(worker.receive(token)?),
        };
        if let Self::Local(engine) = self {
            engine.shed_excess();
        }
        let len = token.buffer_len().min(block.span().len());
        Ok((block, len))
    }
}

impl Block {
    pub(in crate::pool) fn leased((span, lease): (Span, Lease)) -> Self {
        sampling::note_buffer(span.start, span.len(), || None);
        Self {
            start: span.start,
            size: span.len(),
            home: NonNull::from(Box::leak(Box::new(lease))).map_addr(|address| address | LEASED).cast(),
        }
    }

    fn lease(&self) -> Option<*mut Lease> {
        self.is_leased().then(|| self.home.as_ptr().map_addr(|address| address & !LEASED).cast())
    }

    /// Gives nothing back to an engine: that is left to the caller.
    pub(super) fn into_parts(self) -> (Span, Option<Box<Lease>>) {
        let lease = self.lease().filter(|lease| !lease.is_null());
        // SAFETY: the box was the block's, and the block is gone.
        (self.into_bare_span(), lease.map(|lease| unsafe { Box::from_raw(lease) }))
    }

    /// Its lease, if that was made in this process.
    pub(in crate::pool) fn current_lease(&self) -> Option<&Lease> {
        // SAFETY: the box is the block's.
        unsafe { self.lease()?.as_ref() }.filter(|lease| lease.worker.generation.is_current())
    }

    pub(in crate::pool) fn current_lease_mut(&mut self) -> Option<&mut Lease> {
        // SAFETY: the box is the block's.
        unsafe { self.lease()?.as_mut() }.filter(|lease| lease.worker.generation.is_current())
    }

    /// Lengthens a worker's block to hold `len` bytes, more than it does, if the owner has lent it a spare that long.
    pub(in crate::pool) fn grow_into_lent_spare(&mut self, len: usize) -> bool {
        let (old, size) = (self.span(), len.checked_next_multiple_of(GRANULE).unwrap_or(usize::MAX));
        let has_grown = self.current_lease().is_some_and(|lease| lease.claim_spare(size - old.len()));
        if has_grown {
            self.size = size;
            self.note_change(old);
        }
        has_grown
    }

    /// Does nothing for a block that is not this worker's.
    pub(super) fn shorten_lease(&mut self, len: usize) {
        let (kept, size) = (shortened(self.span(), len).len(), self.size);
        if let Some(lease) = self.current_lease_mut().filter(|lease| kept < size || lease.may_have_spare()) {
            lease.shorten(len);
            self.size = kept;
        }
    }

    /// See [`RawBlock::offer`](crate::pool::raw::RawBlock::offer).
    #[cfg(feature = "cuda")]
    pub(in crate::pool) fn offer(self, len: usize) -> Option<Token> {
        self.lease()?;
        let lease = self.into_parts().1?;
        lease.wait_until_shortened().ok()?;
        let token = Token::new(lease.key, len);
        lease.offer();
        Some(token)
    }

    /// See [`Buffer::send`](crate::Buffer::send).
    pub(in crate::pool) fn send<T, E: From<Error>>(
        self,
        len: usize,
        deliver: impl FnOnce(Token) -> Result<T, E>,
    ) -> Result<T, E> {
        let Supplier::Local(engine) = self.supplier()? else {
            let lease = self.into_parts().1.expect("a worker's block is leased");
            lease.wait_until_shortened()?;
            return deliver(Token::new(lease.key, len)).inspect(|_| lease.mark_delivered());
        };
        // SAFETY: rule 1 (one holder), and the block is gone.
        let guard = SendGuard { key: unsafe { engine.lend(self.into_bare_span(), Holder::Owner) }?, engine: &engine };
        let delivered = deliver(Token::new(guard.key, len))?;
        engine.leases()?.lock().mark_delivered(guard.key, Holder::Owner);
        Ok(delivered)
    }
}

/// Takes back a block that the owner set out to send, unless its token was delivered or received.
struct SendGuard<'a> {
    engine: &'a Engine,
    key: u64,
}

impl Drop for SendGuard<'_> {
    fn drop(&mut self) {
        self.engine.take_back(self.key, Holder::Owner);
    }
}
