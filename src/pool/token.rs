//! The 16 bytes that stand for a buffer on its way to another process.

use core::fmt;

/// A claim to one buffer of a shared pool, made by [`Buffer::send`](crate::Buffer::send) and good for one
/// [`Pool::receive`](crate::Pool::receive).
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Token {
    /// The lease's key, mixed with the length so that damage to either gives a key that nobody has.
    pub(super) masked_key: u64,
    pub(super) len: u64,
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
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Token").field("len", &self.len).finish_non_exhaustive()
    }
}
