//! What the calls for shared and pinned pools answer on other systems, where neither kind is compiled.

use super::buffer::Buffer;
use super::engine::Config;
use super::handle::Pool;
use super::token::Token;
use crate::error::{Error, ErrorKind};

const NEEDS_LINUX: &str = "shared pools need Linux on x86-64 or aarch64";

pub(super) fn shared(_: Config) -> Result<Pool, Error> {
    Err(Error::invalid(NEEDS_LINUX))
}

#[cfg(feature = "cuda")]
pub(super) fn pinned(_: Config, _ordinal: usize, _is_shared: bool) -> Result<Pool, Error> {
    Err(Error::new(ErrorKind::NoDriver, "pinned pools need Linux on x86-64 or aarch64"))
}

pub(super) fn address(_: &Pool) -> Option<&str> {
    None
}

pub(super) fn connect(_address: &str) -> Result<Pool, Error> {
    Err(Error::new(ErrorKind::Disconnected, NEEDS_LINUX))
}

pub(super) fn send<T, E: From<Error>>(_: Buffer, _deliver: impl FnOnce(Token) -> Result<T, E>) -> Result<T, E> {
    Err(Error::invalid(NEEDS_LINUX).into())
}

pub(super) fn receive(_: &Pool, _: Token) -> Result<Buffer, Error> {
    Err(Error::invalid(NEEDS_LINUX))
}

pub(super) fn revoke_tokens(_: &Pool) -> Result<usize, Error> {
    Ok(0)
}
