//! A shared pool across processes.
//!
//! The process that made the pool, its *owner*, keeps all the accounts, and *workers* call it over a socket. No lock
//! lies in shared memory, so a worker that is killed leaves nothing half done: its socket closes, and the owner takes
//! back what it held.

mod channel;
mod deferred;
mod server;
mod spare_words;
mod token;
mod wire;
mod worker;

pub(super) use channel::Answer;
pub(super) use deferred::Deferred;
pub(super) use server::Server;
pub(super) use wire::Demand;
pub(super) use worker::{Lease, Worker};
