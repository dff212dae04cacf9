//! A worker's request whose calls another thread makes, so that polling it never waits for the owner.

use super::Worker;
use super::channel::{Answer, Turn};
use super::wire::{Demand, Note};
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
    /// Whether that call lets the owner move the block.
    is_moving: bool,
    has_ended: bool,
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
        let is_resize = matches!(self.demand, Demand::Resize { .. });
        let readiness = if is_resize { turn.prepare_move() } else { Ok(()) };
        let mut progress = self.progress.lock();
        if progress.has_ended {
            return;
        }
        progress.is_moving = is_resize;
        let mut ticket = progress.ticket;
        drop(progress);
        let waker = || self.clone().into();
        let answer = readiness.map_or_else(Answer::Refused, |()| turn.attempt(&mut ticket, self.demand, Some(&waker)));
        let mut progress = self.progress.lock();
        (progress.ticket, progress.is_calling, progress.is_moving) = (ticket, false, false);
        if !matches!(answer, Answer::NoRoom) {
            progress.answer = Some(answer);
            turn.woken.extend(progress.task.take());
        }
    }

    /// Leaves the queue. It gives back a new block that was granted, and returns the answer to a request to resize. It
    /// waits only for a block that the owner is moving.
    pub(in crate::pool) fn end(self: Arc<Self>, worker: &Worker) -> Option<Answer> {
        let mut progress = self.progress.lock();
        progress.has_ended = true;
        if progress.is_moving {
            drop(progress);
            worker.channel.wait_until(|| !self.progress.lock().is_moving);
            progress = self.progress.lock();
        }
        let is_resize = matches!(self.demand, Demand::Resize { .. });
        let (_task, answer) = (progress.task.take(), progress.answer.take_if(|_| is_resize));
        let (ticket, has_more_to_undo) = (progress.ticket, progress.is_calling || progress.answer.is_some());
        drop(progress);
        worker.channel.cancel(ticket);
        if has_more_to_undo {
            worker.channel.queue(move |turn| {
                let Progress { ticket, answer, .. } = core::mem::take(&mut *self.progress.lock());
                turn.channel.cancel(ticket);
                if let Some(Answer::Granted(grant)) = answer {
                    turn.channel.send_note(Note::Drop(grant.key));
                }
            });
        }
        answer
    }
}
