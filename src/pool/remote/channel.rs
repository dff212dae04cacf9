//! A worker's sockets, and the two threads that wait on them for its requests.
//!
//! Calls are made one at a time, in the order in which they were asked for. A thread that may block makes its own. An
//! async task queues its call for the *caller* thread instead. The *listener* thread wakes the requests that wait for
//! room when the owner says that one is worth trying again. Each thread starts when it is first needed.
//!
//! A thread whose deadline passes leaves its reply to the caller thread, which undoes what was granted. Notes need no
//! turn and never wait: those that the socket has no room for are left to that thread too.

use super::spare_words::SpareWords;
use super::wire::{self, Call, Demand, Grant, Note, Reply};
use crate::error::{Error, ErrorKind};
use crate::os::Errno;
use crate::os::socket::{self, Socket, Watch};
use crate::os::thread::Thread;
use crate::pool::engine::{MakeWaker, Ticket};
use crate::pool::source::SharedFile;
use crate::sync::{Mutex, Signal, plain::Status};
use core::ffi::CStr;
use core::task::Waker;
use core::time::Duration;
use std::collections::{BTreeMap, VecDeque};
use std::panic::catch_unwind;
use std::sync::{Arc, Condvar, MutexGuard, OnceLock, PoisonError};
use std::time::Instant;

/// How long an owner may take to greet a worker. It cannot while it has no descriptor to spare.
const GREETING_LIMIT: Duration = Duration::from_secs(30);
/// How often waiting requests ask again while the notifier's socket does not work.
const POLL: Duration = Duration::from_millis(10);

type QueuedCall = Box<dyn FnOnce(&mut Turn<'_>) + Send>;

pub(super) struct Channel {
    address: String,
    socket: Socket,
    greeting: OnceLock<Greeting>,
    /// The standard library's types, which wait with a deadline and without `parking_lot`'s table.
    turns: std::sync::Mutex<Turns>,
    turn_ended: Condvar,
    /// A reply was not read, and would be taken for the next call's. The socket stays open, for the blocks we hold.
    is_out_of_step: Status,
    /// The requests that wait for room. One is added in the turn that got its ticket, so that it misses no notice.
    waiting: Mutex<BTreeMap<Ticket, Waker>>,
    /// Oldest first. They go before any later note or call.
    unsent_notes: Mutex<VecDeque<Note>>,
    caller: Helper,
    listener: Helper,
    is_closed: Status,
}

/// What the owner gives each new worker.
pub(super) struct Greeting {
    pub(super) file: SharedFile,
    pub(super) spare_words: Arc<SpareWords>,
    notifier: Socket,
}

#[derive(Default)]
struct Turns {
    is_taken: bool,
    queued: VecDeque<QueuedCall>,
}

struct Helper {
    thread: Mutex<Option<Thread>>,
    signal: Signal,
}

/// The right to make calls.
pub(super) struct Turn<'a> {
    pub(super) channel: &'a Arc<Channel>,
    /// After this, its calls fail with `TimedOut`.
    deadline: Option<Instant>,
    /// Wakers are foreign code. These are woken, and those dropped, once the turn has ended.
    pub(super) woken: Vec<Waker>,
    spent: Vec<Waker>,
}

pub(super) fn disconnected() -> Error {
    Error::new(ErrorKind::Disconnected, "the process that made the shared pool has ended or has dropped it")
}

fn unanswered() -> Error {
    Error::new(ErrorKind::TimedOut, "the process that made the shared pool has not answered: it is stopped or busy")
}

fn call_failed(errno: Errno) -> Error {
    match errno {
        libc::EPIPE | libc::ECONNRESET => disconnected(),
        _ => Error::system("call the pool's owner")(errno),
    }
}

/// Returns whether it became ready by the deadline.
fn wait_for(watch: Watch, deadline: Option<Instant>) -> Result<bool, Errno> {
    let mut watches = [watch];
    loop {
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let limit_ms = left.map_or(-1, |left| left.as_micros().div_ceil(1000).min(i32::MAX as u128) as i32);
        let is_ready = socket::wait_for_any(&mut watches, limit_ms)?;
        if is_ready || limit_ms == 0 {
            return Ok(is_ready);
        }
    }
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
            turns: Default::default(),
            turn_ended: Condvar::new(),
            is_out_of_step: Status::new(),
            waiting: Mutex::default(),
            unsent_notes: Mutex::default(),
            caller: Helper::new(),
            listener: Helper::new(),
            is_closed: Status::new(),
        }))
    }

    /// It is there once any call has been answered.
    pub(super) fn greeting(&self) -> Option<&Greeting> {
        self.greeting.get()
    }

    fn turns(&self) -> MutexGuard<'_, Turns> {
        self.turns.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Waits for something that a turn brings about.
    pub(super) fn wait_until(&self, is_true: impl Fn() -> bool) {
        drop(self.turn_ended.wait_while(self.turns(), |_| !is_true()));
    }

    /// Makes the queued calls, and then those of `work`.
    pub(super) fn with_turn<T>(self: &Arc<Self>, work: impl FnOnce(&mut Turn<'_>) -> T) -> T {
        let turns = self.turn_ended.wait_while(self.turns(), |turns| turns.is_taken);
        let mut turns = turns.unwrap_or_else(PoisonError::into_inner);
        let queued = core::mem::take(&mut turns.queued);
        let mut turn = Turn::begin(self, turns, None);
        queued.into_iter().for_each(|call| call(&mut turn));
        work(&mut turn)
    }

    /// The same, within a deadline. The queued calls have none, so it leaves them to the caller thread.
    pub(super) fn with_turn_until<T>(
        self: &Arc<Self>,
        deadline: Option<Instant>,
        work: impl FnOnce(&mut Turn<'_>) -> T,
    ) -> Result<T, Error> {
        let Some(end) = deadline else { return Ok(self.with_turn(work)) };
        let (left, is_busy) = (end.saturating_duration_since(Instant::now()), |turns: &mut Turns| {
            turns.is_taken || !turns.queued.is_empty()
        });
        let (turns, wait) =
            self.turn_ended.wait_timeout_while(self.turns(), left, is_busy).unwrap_or_else(PoisonError::into_inner);
        if wait.timed_out() { Err(unanswered()) } else { Ok(work(&mut Turn::begin(self, turns, deadline))) }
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
        self.turns().queued.push_back(Box::new(call));
        self.caller.signal.raise();
    }

    /// Never waits. If no thread can be started for a note that has to, it goes with the next note or call.
    pub(super) fn send_note(self: &Arc<Self>, note: Note) {
        self.unsent_notes.lock().push_back(note);
        if self.send_notes().is_err_and(|errno| errno != libc::EPIPE) && self.start_caller().is_ok() {
            // Without the owner there is nobody to tell.
            self.queue(|turn| _ = turn.send(Self::send_notes));
        }
    }

    fn send_notes(&self) -> Result<(), Errno> {
        let mut notes = self.unsent_notes.lock();
        while let Some(note) = notes.front() {
            self.socket.send(&note.encode(), None)?;
            notes.pop_front();
        }
        Ok(())
    }

    /// Takes a request out of the owner's queue, if it has a place there.
    pub(super) fn cancel(self: &Arc<Self>, ticket: Ticket) {
        if ticket.is_some() {
            let _waker = self.waiting.lock().remove(&ticket);
            self.send_note(Note::Cancel(ticket));
        }
    }

    /// Whatever the socket does, it goes on until the channel is closed.
    fn listen(self: &Arc<Self>) {
        let Some(Greeting { notifier, .. }) = self.greeting() else { return };
        while self.is_closed.get() == 0 {
            let is_notice = matches!(notifier.receive(&mut [0]), Ok([_]));
            let turns = self.turn_ended.wait_while(self.turns(), |turns| turns.is_taken);
            let waiting = core::mem::take(&mut *self.waiting.lock());
            drop(turns);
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

impl<'a> Turn<'a> {
    fn begin(channel: &'a Arc<Channel>, mut turns: MutexGuard<'_, Turns>, deadline: Option<Instant>) -> Self {
        turns.is_taken = true;
        Self { channel, deadline, woken: Vec::new(), spent: Vec::new() }
    }

    /// Waits for the owner's greeting, unless it has come.
    pub(super) fn greet(&mut self) -> Result<(), Error> {
        let Channel { address, socket, greeting, is_out_of_step, .. } = &**self.channel;
        if greeting.get().is_some() {
            return Ok(());
        }
        let (failed, limit) = (not_connected(address), Instant::now() + GREETING_LIMIT);
        let deadline = self.deadline.filter(|&deadline| deadline < limit);
        if !wait_for(socket.watch(), deadline.or(Some(limit))).map_err(&failed)? {
            return Err(if deadline.is_some() { unanswered() } else { failed(libc::ETIMEDOUT) });
        }
        let mut text = [0; wire::GREETING.len()];
        // Whatever went wrong, the message is gone, and no other will come.
        is_out_of_step.set(1);
        let [file, notifier, words] = socket.receive_descriptors(&mut text).map_err(&failed)?;
        if text != wire::GREETING {
            return Err(Error::invalid("the shared pool was made by a release of millpond that this one cannot join"));
        }
        let spare_words = SpareWords::map(&words).map_err(failed)?;
        is_out_of_step.set(0);
        greeting.get_or_init(|| Greeting { file: SharedFile::new(file), spare_words, notifier: Socket(notifier) });
        Ok(())
    }

    /// Repeats `send` whenever the socket has room again.
    fn send(&self, send: impl Fn(&Channel) -> Result<(), Errno>) -> Result<(), Error> {
        loop {
            match send(self.channel) {
                Err(libc::EAGAIN) => {}
                result => return result.map_err(call_failed),
            }
            if !wait_for(self.channel.socket.watch_for_room(), self.deadline).map_err(call_failed)? {
                return Err(unanswered());
            }
        }
    }

    pub(super) fn call(&mut self, call: Call) -> Reply {
        if self.channel.is_out_of_step.get() != 0 {
            return Err(disconnected());
        }
        self.greet()?;
        self.send(|channel| channel.send_notes().and_then(|()| channel.socket.send(&call.encode(), None)))?;
        let is_late = self.deadline.is_some() && wait_for(self.channel.socket.watch(), self.deadline) == Ok(false);
        if is_late && self.channel.start_caller().is_ok() {
            self.channel.turns().queued.push_front(Box::new(move |turn| turn.undo(call)));
            self.channel.caller.signal.raise();
            return Err(unanswered());
        }
        self.read_reply()
    }

    fn read_reply(&mut self) -> Reply {
        let mut room = [0; wire::MAX_MESSAGE];
        let reply = self.channel.socket.receive(&mut room).inspect_err(|_| self.channel.is_out_of_step.set(1));
        wire::decode_reply(reply.map_err(call_failed)?).ok_or_else(disconnected)?
    }

    /// Reads the reply to a call whose thread has given up, and gives back the block or the place in the queue.
    fn undo(&mut self, call: Call) {
        let (Ok(words), Call::Attempt { .. }) = (self.read_reply(), call) else { return };
        match (&words[..], Grant::decode(&words)) {
            (_, Some(grant)) => self.channel.send_note(Note::Drop(grant.key)),
            (&[ticket], None) => self.channel.cancel(Ticket(ticket)),
            _ => {}
        }
    }

    /// Comes before an attempt to resize that may be given up. Such an attempt lets the owner move the block, so it has
    /// to be waited for once it is sent. Therefore the owner first has to show, within the deadline, that it is running.
    pub(super) fn prepare_move(&mut self) -> Result<(), Error> {
        self.call(Call::Ping)?;
        self.deadline = None;
        Ok(())
    }

    /// See [`Engine::attempt`](crate::pool::engine::Engine::attempt).
    pub(super) fn attempt(&mut self, ticket: &mut Ticket, demand: Demand, waker: MakeWaker<'_>) -> Answer {
        self.spent.extend(self.channel.waiting.lock().remove(ticket));
        let words = match self.call(Call::Attempt { demand, ticket: *ticket, can_wait: waker.is_some() }) {
            Ok(words) => words,
            // The owner may not have heard the call, so the ticket is still to be cancelled.
            Err(error) if self.channel.is_out_of_step.get() != 0 && error.kind() != ErrorKind::Disconnected => {
                return Answer::Lost(error);
            }
            Err(error) => return Answer::Refused(error),
        };
        *ticket = Ticket::default();
        let &[number] = &words[..] else {
            return Grant::decode(&words).map_or_else(|| Answer::Lost(disconnected()), Answer::Granted);
        };
        let Some(waker) = waker else { return Answer::NoRoom };
        *ticket = Ticket(number);
        let waker = waker();
        self.channel.waiting.lock().insert(*ticket, waker);
        self.channel.listener.signal.raise();
        self.channel
            .listener
            .start(c"millpond-wait", self.channel, Channel::listen)
            .map_or_else(Answer::Refused, |()| Answer::NoRoom)
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.channel.turns().is_taken = false;
        self.channel.turn_ended.notify_all();
        self.spent.drain(..).for_each(|waker| drop(catch_unwind(|| drop(waker))));
        self.woken.drain(..).for_each(|waker| drop(catch_unwind(|| waker.wake())));
    }
}

/// How an attempt ended.
pub(in crate::pool) enum Answer {
    Granted(Grant),
    NoRoom,
    Refused(Error),
    /// The reply could not be read, so the owner may have granted it.
    Lost(Error),
}
