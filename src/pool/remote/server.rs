//! The owner's thread that answers workers.

use super::spare_words::SpareWords;
use super::wire::{self, Call, Demand, Grant, Note, Reply};
use crate::error::Error;
use crate::os::socket::{self, Socket};
use crate::os::thread::Thread;
use crate::os::{Errno, Span};
use crate::pool::engine::{Engine, Holder, MakeWaker, Resize, Ticket};
use crate::pool::source::SharedFile;
use crate::pool::stock::Stale;
use core::task::Waker;
use core::time::Duration;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::task::Wake;

/// The pause after a call that failed for want of descriptors or memory, and would fail again at once.
const BACK_OFF: Duration = Duration::from_millis(10);

/// Dropping it ends the thread and every connection. The workers' leases stay.
pub(in crate::pool) struct Server {
    pub(in crate::pool) address: String,
    stop: Socket,
    _thread: Thread,
}

struct Session {
    engine: Arc<Engine>,
    file: Arc<SharedFile>,
    connections: Vec<Connection>,
    next_number: u64,
}

struct Connection {
    calls: Socket,
    notifier: Waker,
    spare_words: Arc<SpareWords>,
    holder: Holder,
    tickets: BTreeSet<Ticket>,
}

/// Tells a worker that one of its requests is worth trying again.
struct Notifier(Socket);

impl Wake for Notifier {
    fn wake(self: Arc<Self>) {
        match self.0.send(&[1], None) {
            // A full socket has messages enough to wake the worker.
            Ok(()) | Err(libc::EAGAIN) => {}
            // This needs no memory. The worker wakes, and asks again at intervals from then on.
            Err(_) => self.0.shut_down(),
        }
    }
}

fn unknown_lease() -> Error {
    Error::invalid("the worker holds no such buffer")
}

impl Server {
    pub(in crate::pool) fn start(engine: Arc<Engine>, file: Arc<SharedFile>) -> Result<Self, Error> {
        let address = format!("millpond-{}-{:016x}", std::process::id(), engine.leases()?.lock().random());
        let listener = Socket::listen(&address).map_err(Error::system("listen for workers"))?;
        let [stop, stopped] = Socket::pair().map_err(Error::system("make a socket"))?;
        let session = Session { engine, file, connections: Vec::new(), next_number: 0 };
        let thread = Thread::start(c"millpond-share", move || session.run(&listener, &stopped));
        Ok(Self { address, stop, _thread: thread.map_err(Error::system("start a thread"))? })
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.stop.shut_down();
    }
}

impl Session {
    fn run(mut self, listener: &Socket, stopped: &Socket) {
        crate::pool::own_threads::mark_this_thread();
        loop {
            let sockets = self.connections.iter().map(|connection| &connection.calls).chain([listener, stopped]);
            let mut watches: Vec<_> = sockets.map(Socket::watch).collect();
            if socket::wait_for_any(&mut watches, -1).is_err() {
                std::thread::sleep(BACK_OFF);
            }
            let mut ready = watches.iter().map(|watch| watch.is_ready());
            if ready.next_back() == Some(true) {
                return core::mem::take(&mut self.connections).into_iter().for_each(|connection| self.end(connection));
            }
            let has_new_worker = ready.next_back() == Some(true);
            let mut connections = core::mem::take(&mut self.connections);
            connections.retain_mut(|connection| ready.next() != Some(true) || self.serve(connection));
            self.connections = connections;
            if has_new_worker && self.accept_worker(listener).is_err() {
                std::thread::sleep(BACK_OFF);
            }
        }
    }

    /// For a pool that is closing. It heeds the notes that have arrived, so that what the worker has dropped goes back.
    fn end(&self, mut connection: Connection) {
        connection.cancel_all(&self.engine);
        while socket::wait_for_any(&mut [connection.calls.watch()], 0) == Ok(true)
            && let Some(note) = connection.calls.receive(&mut [0; 64]).ok().and_then(Note::decode)
        {
            self.heed(&mut connection, note);
        }
    }

    fn accept_worker(&mut self, listener: &Socket) -> Result<(), Errno> {
        let calls = listener.accept()?;
        if !calls.is_own_user() {
            return Ok(());
        }
        let [notifier, far_end] = Socket::pair()?;
        let (spare_words, words_file) = SpareWords::create()?;
        if calls.send(&wire::GREETING, Some([&self.file.descriptor, &far_end.0, &words_file])).is_ok() {
            self.next_number += 1;
            let (notifier, holder) = (Arc::new(Notifier(notifier)).into(), Holder::Worker(self.next_number));
            self.connections.push(Connection { calls, notifier, spare_words, holder, tickets: BTreeSet::new() });
        }
        Ok(())
    }

    /// Deals with one message. False if the connection has ended.
    fn serve(&self, connection: &mut Connection) -> bool {
        match connection.calls.receive(&mut [0; 64]) {
            Ok([]) | Err(libc::ECONNRESET) => {
                // The worker has died, or has dropped the pool and all its buffers.
                connection.cancel_all(&self.engine);
                self.engine.take_back_all(connection.holder);
                false
            }
            Ok(message) => {
                if let Some(note) = Note::decode(message) {
                    self.heed(connection, note);
                    return true;
                }
                let call =
                    Call::decode(message).ok_or_else(|| Error::invalid("the pool's owner does not know this call"));
                let reply = wire::encode_reply(call.and_then(|call| self.answer(connection, call)));
                // A worker that has died meanwhile shows as such at the next look.
                while matches!(connection.calls.send(&reply, None), Err(libc::ENOMEM | libc::ENOBUFS)) {
                    std::thread::sleep(BACK_OFF);
                }
                true
            }
            Err(_) => true,
        }
    }

    fn heed(&self, connection: &mut Connection, note: Note) {
        let (engine, holder) = (&*self.engine, connection.holder);
        match note {
            Note::Cancel(ticket) => connection.tickets.take(&ticket).into_iter().for_each(|own| engine.cancel(own)),
            Note::Drop(key) => engine.take_back(key, holder),
            Note::Shorten(key, len) => {
                if let Ok(block) = self.leased(key, holder) {
                    // SAFETY: the worker holds the block, and uses no more than `len` bytes of it from now on. It makes
                    // no token for it before a later call has been answered.
                    let _ = self.change_lease(key, holder, unsafe { engine.shorten(block, len) });
                }
            }
        }
    }

    fn answer(&self, connection: &mut Connection, call: Call) -> Reply {
        let (engine, holder) = (&*self.engine, connection.holder);
        match call {
            Call::Attempt { demand, ticket, can_wait } => {
                let mut ticket = connection.tickets.take(&ticket).unwrap_or_default();
                let waker = || connection.notifier.clone();
                let grant = self.attempt(demand, connection, &mut ticket, can_wait.then_some(&waker));
                connection.tickets.extend(ticket.is_some().then_some(ticket));
                return Ok(grant?.map_or_else(|| vec![ticket.0], Grant::encode));
            }
            Call::Receive(token) => {
                return self.lend(token.redeem(engine)?, holder, Stale::default()).map(Grant::encode);
            }
            Call::RevokeTokens => return Ok(vec![engine.take_back_all(Holder::Nobody) as u64]),
            Call::Trim => return Ok(vec![engine.trim() as u64]),
            Call::Stats => return Ok(crate::layout::stats_to_words(&engine.stats()).collect()),
            Call::Budget => return Ok(crate::layout::budget_to_words(engine.budget()).into()),
            Call::Ping => {}
            Call::Delivered(key) => engine.leases()?.lock().mark_delivered(key, holder),
        }
        Ok(Vec::new())
    }

    /// The grant, if there is room.
    fn attempt(
        &self,
        demand: Demand,
        connection: &Connection,
        ticket: &mut Ticket,
        waker: MakeWaker<'_>,
    ) -> Result<Option<Grant>, Error> {
        let (engine, holder) = (&*self.engine, connection.holder);
        match demand {
            Demand::Take(len) => {
                let Some(block) = engine.attempt(ticket, len, waker)? else { return Ok(None) };
                self.lend(block, holder, engine.begin_use(block)).map(Some)
            }
            Demand::Resize { key, len, kept, slot } => {
                let resize = Resize { block: self.leased(key, holder)?, len, kept, is_remote: true };
                let longer = if len <= resize.block.len() {
                    Some(resize.block)
                } else {
                    // SAFETY: the worker holds the block, and leaves it alone until the reply.
                    unsafe { engine.attempt_resize(ticket, resize, waker) }?
                };
                let Some(longer) = longer else { return Ok(None) };
                let slot = slot.and_then(|index| connection.spare_words.slot(index));
                let spare = slot.map_or(0, |slot| engine.lend_spare(longer, slot));
                let stale = engine.begin_use(Span::at(longer.start, longer.len() + spare));
                self.change_lease(key, holder, longer)?;
                let (location, is_zeroing) = (self.file.locate(longer), engine.config.is_zeroing);
                Ok(Some(Grant { key, location, is_zeroing, has_spare: spare > 0, stale }))
            }
        }
    }

    /// The block of a lease, with what the worker has claimed of its spare. It can claim no more.
    fn leased(&self, key: u64, holder: Holder) -> Result<Span, Error> {
        let block = self.engine.leases()?.lock().block_mut(key, holder).copied().ok_or_else(unknown_lease)?;
        let block = self.engine.recall_spare(block);
        self.change_lease(key, holder, block).map(|()| block)
    }

    fn change_lease(&self, key: u64, holder: Holder, block: Span) -> Result<(), Error> {
        self.engine.leases()?.lock().block_mut(key, holder).map(|leased| *leased = block).ok_or_else(unknown_lease)
    }

    fn lend(&self, block: Span, holder: Holder, stale: Stale) -> Result<Grant, Error> {
        let (location, is_zeroing) = (self.file.locate(block), self.engine.config.is_zeroing);
        // SAFETY: the engine has just handed the block to us.
        let key = unsafe { self.engine.lend(block, holder) }?;
        Ok(Grant { key, location, is_zeroing, has_spare: false, stale })
    }
}

impl Connection {
    fn cancel_all(&mut self, engine: &Engine) {
        // From the back, so that none is served only to be cancelled.
        core::mem::take(&mut self.tickets).into_iter().rev().for_each(|ticket| engine.cancel(ticket));
    }
}
