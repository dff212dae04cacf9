//! Passing buffers between the processes of a shared pool.

use super::buffer::Buffer;
use super::handle::Pool;
use super::kinds;
use super::token::Token;
use crate::error::Error;

impl Pool {
    /// For a shared pool, the text that another process gives to [`Self::connect`].
    pub fn address(&self) -> Option<&str> {
        kinds::address(self)
    }

    /// Joins the shared pool at `address`, as a worker. Its owner is a process of the same user, in the same network
    /// namespace. A forked child needs no such call.
    ///
    /// # Errors
    /// [`Disconnected`](crate::ErrorKind::Disconnected) if there is no such pool.
    pub fn connect(address: &str) -> Result<Self, Error> {
        kinds::connect(address)
    }

    /// Takes over the buffer that was given to [`Buffer::send`].
    ///
    /// # Errors
    /// [`InvalidToken`](crate::ErrorKind::InvalidToken) if the token is stale, repeated or damaged.
    pub fn receive(&self, token: Token) -> Result<Buffer, Error> {
        kinds::receive(self, token)
    }

    /// Takes back every buffer that was sent and has not been received, and returns how many. Their tokens become
    /// stale. Call it after discarding a channel with tokens in it.
    ///
    /// # Errors
    /// In a worker process, [`Disconnected`](crate::ErrorKind::Disconnected) once the pool's owner has gone.
    pub fn revoke_tokens(&self) -> Result<usize, Error> {
        kinds::revoke_tokens(self)
    }
}

impl Buffer {
    /// Hands a buffer of a shared pool to another process. `deliver` passes the token on, by any means, and the other
    /// side calls [`Pool::receive`](crate::Pool::receive).
    ///
    /// Until `deliver` has succeeded the buffer is this process's, and goes back to the pool if that fails or the
    /// process dies. From then on it waits for its receiver, even if this process ends.
    ///
    /// ```
    /// use std::io::{Read, Write};
    /// let pool = millpond::Pool::builder().shared()?;
    /// let (mut reader, mut writer) = std::io::pipe()?;
    ///
    /// let mut batch = pool.take(5)?;
    /// batch.copy_from_slice(b"hello");
    /// batch.send(|token| writer.write_all(&token.to_bytes()))?;
    ///
    /// let mut bytes = [0; millpond::Token::LEN];
    /// reader.read_exact(&mut bytes)?;
    /// assert_eq!(*pool.receive(millpond::Token::from_bytes(bytes))?, *b"hello");
    /// # Ok::<(), std::io::Error>(())
    /// ```
    ///
    /// # Errors
    /// That of `deliver`, or [`InvalidInput`](crate::ErrorKind::InvalidInput) if the pool is not shared.
    pub fn send<T, E: From<Error>>(self, deliver: impl FnOnce(Token) -> Result<T, E>) -> Result<T, E> {
        kinds::send(self, deliver)
    }
}
