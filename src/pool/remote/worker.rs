//! A shared pool as another process than its owner sees it.

use super::Token;
use super::wire::{self, Call, Reply};
use crate::error::{Error, ErrorKind};
use crate::metrics::PoolStats;
use crate::os::socket::{self, Socket};
use crate::os::thread::Thread;
use crate::os::{Errno, Generation, Span};
use crate::pool::engine::{MakeWaker, Ticket};
use crate::pool::source::SharedFile;
use crate::sync::Lock;
use core::task::Waker;
use std::collections::BTreeMap;
use std::sync::Arc;

/// How long an owner may take to greet a worker. It cannot while it has no descriptor to spare.
const GREETING_LIMIT_MS: i32 = 30_000;

pub(in crate::pool) struct Worker {
    pub(in crate::pool) generation: Generation,
    pub(in crate::pool) budget: usize,
    file: SharedFile,
    channel: Arc<Channel>,
    /// Started when a request first may have to wait.
    listener: Lock<Option<Thread>>,
}

struct Channel {
    /// Locked from a call until its reply has been dealt with, so that no ring is missed in between.
    calls: Lock<Calls>,
    notifier: Socket,
}

struct Calls {
    socket: Socket,
    waiting: BTreeMap<Ticket, Waker>,
    /// A reply was not read, and would be taken for the next call's. The socket stays open, for the blocks we hold.
    is_out_of_step: bool,
}

/// A worker's hold on a block. Dropping it gives the block back.
pub(in crate::pool) struct Lease {
    pub(in crate::pool) worker: Arc<Worker>,
    pub(in crate::pool) key: u64,
    /// What the owner is told when this is dropped.
    last_call: Option<Call>,
}

fn disconnected() -> Error {
    Error::new(ErrorKind::Disconnected, "the process that made the shared pool has ended or has dropped it")
}

impl Calls {
    fn call(&mut self, call: Call) -> Reply {
        let failed = |errno| match errno {
            libc::EPIPE | libc::ECONNRESET => disconnected(),
            _ => Error::system("call the pool's owner")(errno),
        };
        if self.is_out_of_step {
            return Err(disconnected());
        }
        self.socket.send(&call.encode(), None).map_err(failed)?;
        let mut room = [0; wire::MAX_MESSAGE];
        let reply = self.socket.receive(&mut room).inspect_err(|_| self.is_out_of_step = true);
        wire::decode_reply(reply.map_err(failed)?).ok_or_else(disconnected)?
    }
}

impl Channel {
    fn listen(&self) {
        loop {
            let has_ended = !matches!(self.notifier.receive(&mut [0]), Ok([_]));
            let waiting = core::mem::take(&mut self.calls.lock().waiting);
            waiting.into_values().for_each(|waker| drop(std::panic::catch_unwind(|| waker.wake())));
            if has_ended {
                return;
            }
        }
    }
}

impl Worker {
    pub(in crate::pool) fn connect(address: &str) -> Result<Arc<Self>, Error> {
        let failed = |errno: Errno| match errno {
            libc::ECONNREFUSED | libc::ECONNRESET | libc::ENAMETOOLONG => {
                let message = format_args!("no process of this user has a shared pool at the address {address:?}");
                Error::new(ErrorKind::Disconnected, message)
            }
            _ => Error::system("connect to the shared pool")(errno),
        };
        // Other programs' sockets are none of our business.
        let is_pool = address.starts_with("millpond-");
        let socket = if is_pool { Socket::connect(address) } else { Err(libc::ECONNREFUSED) }.map_err(failed)?;
        if !socket.is_own_user() {
            return Err(failed(libc::ECONNREFUSED));
        }
        if !socket::wait_for_any(&mut [socket.watch()], GREETING_LIMIT_MS).map_err(failed)? {
            return Err(failed(libc::ETIMEDOUT));
        }
        let mut greeting = [0; wire::GREETING.len() + size_of::<usize>()];
        let [file, notifier] = socket.receive_descriptors(&mut greeting).map_err(failed)?;
        let Some(Ok(budget)) = greeting.strip_prefix(&wire::GREETING).map(TryInto::try_into) else {
            return Err(Error::invalid("the shared pool was made by a release of millpond that this one cannot join"));
        };
        let channel = Arc::new(Channel {
            calls: Lock::new(Calls { socket, waiting: BTreeMap::new(), is_out_of_step: false }),
            notifier: Socket(notifier),
        });
        let (generation, file) = (Generation::current(), SharedFile::new(file));
        Ok(Arc::new(Self {
            generation,
            budget: usize::from_ne_bytes(budget),
            file,
            channel,
            listener: Lock::new(None),
        }))
    }

    fn call(&self, call: Call) -> Reply {
        self.channel.calls.lock().call(call)
    }

    fn accept_grant(self: &Arc<Self>, words: &[u64]) -> Result<(Span, Lease), Error> {
        let (key, location) = wire::decode_grant(words).ok_or_else(disconnected)?;
        let lease = Lease { worker: self.clone(), key, last_call: Some(Call::Drop(key)) };
        Ok((self.file.map(location)?, lease))
    }

    /// See [`Engine::attempt`](crate::pool::engine::Engine::attempt).
    pub(in crate::pool) fn attempt(
        self: &Arc<Self>,
        ticket: &mut Ticket,
        len: usize,
        waker: MakeWaker<'_>,
    ) -> Result<Option<(Span, Lease)>, Error> {
        let mut calls = self.channel.calls.lock();
        let old_waker = calls.waiting.remove(ticket);
        let reply = calls.call(Call::Take { len, ticket: *ticket, can_wait: waker.is_some() });
        match (reply.as_deref(), waker) {
            (Ok(&[number]), Some(waker)) => {
                *ticket = Ticket(number);
                calls.waiting.insert(*ticket, waker());
            }
            (Ok(_), _) => *ticket = Ticket::default(),
            // The owner may not have heard the call, so the ticket is still to be cancelled.
            (Err(_), _) => {}
        }
        drop((calls, old_waker));
        match &reply?[..] {
            [_] if ticket.is_some() => self.start_listener().map(|()| None),
            [_] => Ok(None),
            grant => self.accept_grant(grant).map(Some),
        }
    }

    fn start_listener(&self) -> Result<(), Error> {
        let mut listener = self.listener.lock();
        if listener.is_none() {
            let channel = self.channel.clone();
            let thread = Thread::start(c"millpond-wait", move || channel.listen());
            *listener = Some(thread.map_err(Error::system("start a thread"))?);
        }
        Ok(())
    }

    pub(in crate::pool) fn cancel(&self, ticket: Ticket) {
        let waker = self.channel.calls.lock().waiting.remove(&ticket);
        drop((waker, self.call(Call::Cancel(ticket))));
    }

    pub(in crate::pool) fn receive(self: &Arc<Self>, token: Token) -> Result<(Span, Lease), Error> {
        self.accept_grant(&self.call(Call::Receive(token))?)
    }

    fn count(&self, call: Call) -> Result<usize, Error> {
        self.call(call)?.first().map(|&count| count as usize).ok_or_else(disconnected)
    }

    pub(in crate::pool) fn revoke_tokens(&self) -> Result<usize, Error> {
        self.count(Call::RevokeTokens)
    }

    pub(in crate::pool) fn trim(&self) -> Result<usize, Error> {
        self.count(Call::Trim)
    }

    pub(in crate::pool) fn stats(&self) -> Option<PoolStats> {
        wire::decode_stats(&self.call(Call::Stats).ok()?)
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if self.generation.is_current() {
            self.channel.notifier.shut_down();
        } else {
            core::mem::forget(self.listener.lock().take());
        }
    }
}

impl Lease {
    /// Leaves the block to whoever receives its token.
    pub(in crate::pool) fn mark_delivered(mut self) {
        self.last_call = Some(Call::Delivered(self.key));
    }

    /// The same, but the block comes back if the worker ends first.
    #[cfg(feature = "cuda")]
    pub(in crate::pool) fn offer(mut self) {
        self.last_call = None;
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some(call) = self.last_call.filter(|_| self.worker.generation.is_current()) {
            // Without the owner there is nobody to give it to.
            let _ = self.worker.call(call);
        }
    }
}
