//! The 16 bytes that stand for a buffer on its way to another process.

use crate::error::{Error, ErrorKind};
use crate::os::Span;
use crate::pool::engine::Engine;
use core::fmt;

/// A claim to one buffer of a shared pool, made by [`Buffer::send`](crate::Buffer::send) and good for one
/// [`Pool::receive`](crate::Pool::receive).
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Token {
    /// The lease's key, mixed with the length so that damage to either gives a key that nobody has.
    pub(super) masked_key: u64,
    pub(super) len: u64,
}

fn mix(len: u64) -> u64 {
    len.wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29)
}

impl Token {
    /// The length of a token in bytes.
    pub const LEN: usize = 16;

    /// The bytes to pass to another process, by any means.
    pub fn to_bytes(self) -> [u8; Self::LEN] {
        (u128::from(self.masked_key) << 64 | u128::from(self.len)).to_le_bytes()
    }

    /// Takes any bytes. They are checked when the token is received.
    pub fn from_bytes(bytes: [u8; Self::LEN]) -> Self {
        let both = u128::from_le_bytes(bytes);
        Self { masked_key: (both >> 64) as u64, len: both as u64 }
    }

    pub(in crate::pool) fn new(key: u64, len: usize) -> Self {
        Self { masked_key: key ^ mix(len as u64), len: len as u64 }
    }

    /// The buffer's length, once the token has proved good.
    pub(in crate::pool) fn buffer_len(self) -> usize {
        self.len as usize
    }

    /// Ends the lease that the token names. The caller holds its block now.
    pub(in crate::pool) fn redeem(self, engine: &Engine) -> Result<Span, Error> {
        let mut leases = engine.leases()?.lock();
        leases.end(self.masked_key ^ mix(self.len), |block, _| self.buffer_len() <= block.len()).ok_or_else(|| {
            let message = "the token names no buffer of this pool: it is damaged, was received or revoked before, \
                           or its sender died while sending it";
            Error::new(ErrorKind::InvalidToken, message)
        })
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Token").field("len", &self.len).finish_non_exhaustive()
    }
}
