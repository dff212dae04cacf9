//! A worker's sockets, and the two threads that wait on them for its requests.
//!
//! Calls are made one at a time, in the order in which they were asked for. A thread that may block makes its own. An
//! async task queues its call for the *caller* thread instead. The *listener* thread wakes the requests that wait for
//! room when the owner says that one is worth trying again. Each thread starts when it is first needed.

use super::wire::{self, Call, Demand, Reply};
use crate::error::{Error, ErrorKind};
use crate::os::Errno;
use crate::os::socket::{self, Socket};
use crate::os::thread::Thread;
use crate::pool::engine::{MakeWaker, Ticket};
use crate::pool::source::SharedFile;
use crate::sync::{Mutex, Signal, plain::Status};
use core::ffi::CStr;
use core::task::Waker;
use core::time::Duration;
use std::collections::{BTreeMap, VecDeque};
use std::panic::catch_unwind;
use std::sync::{Arc, OnceLock};

/// How long an owner may take to greet a worker. It cannot while it has no descriptor to spare.
const GREETING_LIMIT_MS: i32 = 30_000;
/// How often waiting requests ask again while the notifier's socket does not work.
const POLL: Duration = Duration::from_millis(10);

type QueuedCall = Box<dyn FnOnce(&mut Turn<'_>) + Send>;

pub(super) struct Channel {
    address: String,
    socket: Socket,
    greeting: OnceLock<Greeting>,
    /// Locked from a call until its reply has been dealt with, so that no notice is missed in between.
    calls: Mutex<Calls>,
    queued: Mutex<VecDeque<QueuedCall>>,
    caller: Helper,
    listener: Helper,
    is_closed: Status,
}

/// What the owner gives each new worker.
pub(super) struct Greeting {
    pub(super) file: SharedFile,
    notifier: Socket,
}

#[derive(Default)]
struct Calls {
    waiting: BTreeMap<Ticket, Waker>,
    /// A reply was not read, and would be taken for the next call's. The socket stays open, for the blocks we hold.
    is_out_of_step: bool,
}

struct Helper {
    thread: Mutex<Option<Thread>>,
    signal: Signal,
}

/// The right to make calls.
pub(super) struct Turn<'a> {
    channel: &'a Arc<Channel>,
    calls: &'a mut Calls,
    /// Wakers are foreign code. These are woken, and those dropped, once the lock is left.
    pub(super) woken: Vec<Waker>,
    spent: Vec<Waker>,
}

pub(super) fn disconnected() -> Error {
    Error::new(ErrorKind::Disconnected, "the process that made the shared pool has ended or has dropped it")
}

fn not_connected(address: &str) -> impl Fn(Errno) -> Error {
    move |errno| match errno {
        libc::ECONNREFUSED | libc::ECONNRESET | libc::ENAMETOOLONG => {
            let message = format_args!("no process of this user has a shared pool at the address {address:?}");
            Error::new(ErrorKind::Disconnected, message)
        }
        _ => Error::system("connect to the shared pool")(errno),
    }
}

impl Helper {
    fn new() -> Self {
        Self { thread: Mutex::new(None), signal: Signal::new() }
    }

    /// Starts the thread unless it runs.
    fn start(&self, name: &'static CStr, channel: &Arc<Channel>, work: fn(&Arc<Channel>)) -> Result<(), Error> {
        let mut thread = self.thread.lock();
        if thread.is_none() {
            let channel = channel.clone();
            *thread = Some(Thread::start(name, move || work(&channel)).map_err(Error::system("start a thread"))?);
        }
        Ok(())
    }

    fn join(&self) {
        self.signal.raise();
        let thread = self.thread.lock().take();
        drop(thread);
    }
}

impl Channel {
    /// Does not wait for the owner.
    pub(super) fn connect(address: &str) -> Result<Arc<Self>, Error> {
        // Other programs' sockets are none of our business.
        let socket = if address.starts_with("millpond-") { Socket::connect(address) } else { Err(libc::ECONNREFUSED) };
        let socket = socket.and_then(|socket| socket.is_own_user().then_some(socket).ok_or(libc::ECONNREFUSED));
        Ok(Arc::new(Self {
            address: address.into(),
            socket: socket.map_err(not_connected(address))?,
            greeting: OnceLock::new(),
            calls: Mutex::default(),
            queued: Mutex::default(),
            caller: Helper::new(),
            listener: Helper::new(),
            is_closed: Status::new(),
        }))
    }

    /// It is there once any call has been answered.
    pub(super) fn greeting(&self) -> Option<&Greeting> {
        self.greeting.get()
    }

    /// Makes the queued calls, and then those of `work`.
    pub(super) fn with_turn<T>(self: &Arc<Self>, work: impl FnOnce(&mut Turn<'_>) -> T) -> T {
        let mut calls = self.calls.lock();
        let mut turn = Turn { channel: self, calls: &mut calls, woken: Vec::new(), spent: Vec::new() };
        let queued = core::mem::take(&mut *self.queued.lock());
        queued.into_iter().for_each(|call| call(&mut turn));
        let result = work(&mut turn);
        let Turn { woken, spent, .. } = turn;
        drop(calls);
        spent.into_iter().for_each(|waker| drop(catch_unwind(|| drop(waker))));
        woken.into_iter().for_each(|waker| drop(catch_unwind(|| waker.wake())));
        result
    }

    /// Comes before the first [`Self::queue`].
    pub(super) fn start_caller(self: &Arc<Self>) -> Result<(), Error> {
        self.caller.start(c"millpond-call", self, |channel| {
            while channel.is_closed.get() == 0 {
                channel.with_turn(|_| ());
                channel.caller.signal.wait(None);
            }
        })
    }

    /// Has `call` made soon, without waiting for it.
    pub(super) fn queue(&self, call: impl FnOnce(&mut Turn<'_>) + Send + 'static) {
        self.queued.lock().push_back(Box::new(call));
        self.caller.signal.raise();
    }

    /// Whatever the socket does, it goes on until the channel is closed.
    fn listen(self: &Arc<Self>) {
        let Some(Greeting { notifier, .. }) = self.greeting() else { return };
        while self.is_closed.get() == 0 {
            let is_notice = matches!(notifier.receive(&mut [0]), Ok([_]));
            let waiting = core::mem::take(&mut self.calls.lock().waiting);
            let is_idle = waiting.is_empty();
            waiting.into_values().for_each(|waker| drop(catch_unwind(|| waker.wake())));
            if !is_notice && self.is_closed.get() == 0 {
                if is_idle {
                    self.listener.signal.wait(None);
                }
                std::thread::sleep(POLL);
            }
        }
    }

    /// Ends the connection and the threads. The owner takes back whatever this worker still holds.
    pub(super) fn close(&self) {
        self.is_closed.set(1);
        self.socket.shut_down();
        self.caller.join();
        self.greeting().inspect(|greeting| greeting.notifier.shut_down());
        self.listener.join();
    }
}

impl Turn<'_> {
    /// Waits for the owner's greeting, unless it has come.
    pub(super) fn greet(&mut self) -> Result<(), Error> {
        let Channel { address, socket, greeting, .. } = &**self.channel;
        if greeting.get().is_some() {
            return Ok(());
        }
        let failed = not_connected(address);
        if !socket::wait_for_any(&mut [socket.watch()], GREETING_LIMIT_MS).map_err(&failed)? {
            return Err(failed(libc::ETIMEDOUT));
        }
        let mut text = [0; wire::GREETING.len()];
        // Whatever went wrong, the message is gone, and no other will come.
        self.calls.is_out_of_step = true;
        let [file, notifier] = socket.receive_descriptors(&mut text).map_err(failed)?;
        if text != wire::GREETING {
            return Err(Error::invalid("the shared pool was made by a release of millpond that this one cannot join"));
        }
        self.calls.is_out_of_step = false;
        greeting.get_or_init(|| Greeting { file: SharedFile::new(file), notifier: Socket(notifier) });
        Ok(())
    }

    pub(super) fn call(&mut self, call: Call) -> Reply {
        let failed = |errno| match errno {
            libc::EPIPE | libc::ECONNRESET => disconnected(),
            _ => Error::system("call the pool's owner")(errno),
        };
        if self.calls.is_out_of_step {
            return Err(disconnected());
        }
        self.greet()?;
        self.channel.socket.send(&call.encode(), None).map_err(failed)?;
        let mut room = [0; wire::MAX_MESSAGE];
        let reply = self.channel.socket.receive(&mut room).inspect_err(|_| self.calls.is_out_of_step = true);
        wire::decode_reply(reply.map_err(failed)?).ok_or_else(disconnected)?
    }

    /// See [`Engine::attempt`](crate::pool::engine::Engine::attempt).
    pub(super) fn attempt(&mut self, ticket: &mut Ticket, demand: Demand, waker: MakeWaker<'_>) -> Answer {
        self.spent.extend(self.calls.waiting.remove(ticket));
        let words = match self.call(Call::Attempt { demand, ticket: *ticket, can_wait: waker.is_some() }) {
            Ok(words) => words,
            // The owner may not have heard the call, so the ticket is still to be cancelled.
            Err(error) if self.calls.is_out_of_step && error.kind() != ErrorKind::Disconnected => {
                return Answer::Lost(error);
            }
            Err(error) => return Answer::Refused(error),
        };
        *ticket = Ticket::default();
        let &[number] = &words[..] else { return Answer::Granted(words) };
        let Some(waker) = waker else { return Answer::NoRoom };
        *ticket = Ticket(number);
        self.calls.waiting.insert(*ticket, waker());
        self.channel.listener.signal.raise();
        self.channel
            .listener
            .start(c"millpond-wait", self.channel, Channel::listen)
            .map_or_else(Answer::Refused, |()| Answer::NoRoom)
    }

    pub(super) fn cancel(&mut self, ticket: Ticket) {
        self.spent.extend(self.calls.waiting.remove(&ticket));
        // Without the owner there is no queue to leave.
        let _ = ticket.is_some().then(|| self.call(Call::Cancel(ticket)));
    }
}

/// How an attempt ended.
pub(in crate::pool) enum Answer {
    Granted(Vec<u64>),
    NoRoom,
    Refused(Error),
    /// The reply could not be read, so the owner may have granted it.
    Lost(Error),
}
