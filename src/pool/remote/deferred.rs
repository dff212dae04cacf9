//! A worker's request whose calls another thread makes, so that polling it never waits for the owner.

use super::Worker;
use super::channel::{Answer, Turn};
use super::wire::{self, Call, Demand};
use crate::error::Error;
use crate::pool::engine::Ticket;
use crate::sync::Mutex;
use core::task::Waker;
use std::sync::Arc;
use std::task::Wake;

pub(in crate::pool) struct Deferred {
    demand: Demand,
    progress: Mutex<Progress>,
}

#[derive(Default)]
struct Progress {
    ticket: Ticket,
    /// Whether a call is queued or under way.
    is_calling: bool,
    /// Any answer but "no room".
    answer: Option<Answer>,
    task: Option<Waker>,
}

impl Wake for Deferred {
    fn wake(self: Arc<Self>) {
        let task = self.progress.lock().task.take();
        task.into_iter().for_each(Waker::wake);
    }
}

impl Deferred {
    pub(in crate::pool) fn new(worker: &Worker, demand: Demand) -> Result<Arc<Self>, Error> {
        worker.channel.start_caller().map(|()| Arc::new(Self { demand, progress: Mutex::default() }))
    }

    /// Returns the answer if it has come. Otherwise it asks again, and `task` is woken when there is news.
    pub(in crate::pool) fn poll(self: &Arc<Self>, worker: &Worker, task: &Waker) -> Option<Answer> {
        let task = task.clone();
        let mut progress = self.progress.lock();
        if let Some(answer) = progress.answer.take() {
            return Some(answer);
        }
        let (_earlier, was_calling) = (progress.task.replace(task), core::mem::replace(&mut progress.is_calling, true));
        drop(progress);
        if !was_calling {
            let request = self.clone();
            worker.channel.queue(move |turn| request.attempt(turn));
        }
        None
    }

    fn attempt(self: Arc<Self>, turn: &mut Turn<'_>) {
        let mut ticket = self.progress.lock().ticket;
        let answer = turn.attempt(&mut ticket, self.demand, Some(&|| self.clone().into()));
        let mut progress = self.progress.lock();
        (progress.ticket, progress.is_calling) = (ticket, false);
        if !matches!(answer, Answer::NoRoom) {
            progress.answer = Some(answer);
            turn.woken.extend(progress.task.take());
        }
    }

    /// Leaves the queue, and gives back a new block that was granted. A block that is being resized may be on the move:
    /// it waits for that, and returns the answer.
    pub(in crate::pool) fn end(self: Arc<Self>, worker: &Worker) -> Option<Answer> {
        let is_resize = matches!(self.demand, Demand::Resize { .. });
        if is_resize && self.progress.lock().is_calling {
            worker.channel.with_turn(|_| ());
        }
        let mut progress = self.progress.lock();
        let (_task, answer) = (progress.task.take(), progress.answer.take_if(|_| is_resize));
        let has_ended = !progress.is_calling && !progress.ticket.is_some() && progress.answer.is_none();
        drop(progress);
        if !has_ended {
            worker.channel.queue(move |turn| {
                let Progress { ticket, answer, .. } = core::mem::take(&mut *self.progress.lock());
                turn.cancel(ticket);
                if let Some(Answer::Granted(words)) = answer {
                    // Without the owner there is nobody to give it to.
                    let _ = wire::decode_grant(&words).map(|(key, _)| turn.call(Call::Drop(key)));
                }
            });
        }
        answer
    }
}
