//! Making and redeeming tokens.

use crate::error::{Error, ErrorKind};
use crate::os::Span;
use crate::pool::engine::Engine;
use crate::pool::token::Token;

fn mix(len: u64) -> u64 {
    len.wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29)
}

impl Token {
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
