//! The pools that only Linux has: shared and pinned ones. `portable/kinds.rs` refuses the same calls.

use super::block::Supplier;
use super::buffer::Buffer;
use super::engine::{Config, Holder};
use super::handle::{AfterFork, Link, Pool};
use super::source::{SharedFile, SharedSource, Source};
use super::token::Token;
use crate::error::Error;
use std::sync::Arc;
#[cfg(feature = "cuda")]
use {super::source::PinnedSource, crate::cuda::Context};

/// A shared pool on the pages of `file`.
pub(super) fn serve(source: impl Source + 'static, file: Arc<SharedFile>, config: Config) -> Result<Pool, Error> {
    Link::serve(source, file, config).map(|(link, address)| Pool::on_host(link, AfterFork::Connect(address)))
}

pub(super) fn shared(config: Config) -> Result<Pool, Error> {
    let source = SharedSource::new()?;
    let file = source.file.clone();
    serve(source, file, config)
}

#[cfg(feature = "cuda")]
pub(super) fn pinned(config: Config, ordinal: usize, is_shared: bool) -> Result<Pool, Error> {
    let (context, pages) = (Context::open(ordinal)?, SharedSource::new()?);
    let (file, source) = (pages.file.clone(), PinnedSource::aliased(pages, context, is_shared));
    if is_shared {
        serve(source, file, config)
    } else {
        Ok(Pool::on_host(Link::open(source, config)?, AfterFork::Refuse))
    }
}

pub(super) fn address(pool: &Pool) -> Option<&str> {
    if let AfterFork::Connect(address) = &pool.handle.after_fork { Some(address) } else { None }
}

pub(super) fn connect(address: &str) -> Result<Pool, Error> {
    super::setup::set_up_process();
    let pool = Pool::open_as(AfterFork::Connect(address.into()))?;
    if let Supplier::Remote(worker) = pool.handle.supplier()? {
        worker.greet()?;
    }
    Ok(pool)
}

pub(super) fn send<T, E: From<Error>>(mut buffer: Buffer, deliver: impl FnOnce(Token) -> Result<T, E>) -> Result<T, E> {
    let len = buffer.len();
    buffer.truncate(len);
    buffer.into_block().send(len, deliver)
}

pub(super) fn receive(pool: &Pool, token: Token) -> Result<Buffer, Error> {
    pool.handle.supplier()?.receive(token).map(|(block, len)| Buffer::new(block, len))
}

pub(super) fn revoke_tokens(pool: &Pool) -> Result<usize, Error> {
    match pool.handle.supplier()? {
        Supplier::Local(engine) => Ok(engine.take_back_all(Holder::Nobody)),
        Supplier::Remote(worker) => worker.revoke_tokens(),
    }
}
