//! A fence after all the work that any library in this process has given to any device.
//!
//! Such a fence is an event for each whole context, and recording one spoils every graph capture in that context. So making
//! a fence calls no driver: it is *pending* until one of these comes.
//!
//! - [`AllDevicesFence::record_pending`], which a pool calls when it is asked for memory. It does nothing during a capture
//!   that has been announced, or that the driver admits to.
//! - [`AllDevicesFence::wait_for_pending`], which spoils no capture but blocks.
//!
//! Both run only inside the program's calls. On a timer, the first could spoil a capture that nobody announced, and the
//! second could come between the launches of a collective, and deadlock.

use millpond::__private::lending::{Context, Fence, Mutex, Scope};
use std::collections::VecDeque;

/// The fences that are pending together have the same number.
#[derive(Clone, Copy)]
pub(super) struct AllDevicesFence(u64);

struct State {
    /// The number that new fences get.
    pending: u64,
    /// Whether any fence has that number.
    is_any_pending: bool,
    /// Each number with its events, in order.
    recorded: VecDeque<(u64, Vec<Fence>)>,
    /// Fences with a lower number have been passed.
    passed: u64,
    captures: usize,
}

static STATE: Mutex<State> =
    Mutex::new(State { pending: 0, is_any_pending: false, recorded: VecDeque::new(), passed: 0, captures: 0 });

/// Call it before a graph capture begins, and [`end_capture`] once that has ended.
pub fn begin_capture() {
    STATE.lock().captures += 1;
}

/// See [`begin_capture`].
pub fn end_capture() {
    let mut state = STATE.lock();
    state.captures = state.captures.saturating_sub(1);
}

impl AllDevicesFence {
    pub(super) fn new() -> Self {
        let mut state = STATE.lock();
        state.is_any_pending = true;
        Self(state.pending)
    }

    /// Whether [`Self::record_pending`] returns at once. With a driver before CUDA 12.5 it waits for the work.
    pub(super) fn can_be_recorded() -> bool {
        Scope::new().is_ok_and(|scope| Fence::can_follow_all_work(&scope))
    }

    pub(super) fn record_pending() {
        // A forked child gets no scope, and so never takes the lock, which it may have inherited locked.
        let Ok(_scope) = Scope::new() else { return };
        // The lock keeps a capture from being announced between the check and the events.
        let mut state = STATE.lock();
        if !state.is_any_pending || state.captures > 0 {
            return;
        }
        if !Self::can_be_recorded() {
            drop(state);
            return Self::wait_for_pending();
        }
        if let Ok(events) =
            Context::all_in_use().and_then(|contexts| contexts.iter().map(Fence::after_all_work).collect())
        {
            let number = state.close_pending();
            state.recorded.push_back((number, events));
        }
    }

    /// Returns once every fence that exists now has been passed, unless the driver cannot be used.
    pub(super) fn wait_for_pending() {
        let number = STATE.lock().close_pending();
        let wait = |context: &Context| context.enter().map(|scope| context.wait_for_all_work(&scope));
        if Context::all_in_use().and_then(|contexts| contexts.iter().try_for_each(wait)).is_ok() {
            let mut state = STATE.lock();
            state.passed = state.passed.max(number + 1);
        }
    }

    pub(super) fn is_passed(self) -> bool {
        let mut state = STATE.lock();
        while let Some((number, _)) = state.recorded.pop_front_if(|(_, events)| events.iter().all(Fence::is_passed)) {
            state.passed = state.passed.max(number + 1);
        }
        self.0 < state.passed
    }
}

impl State {
    /// Returns the number of the pending fences, and gives later ones the next.
    fn close_pending(&mut self) -> u64 {
        self.is_any_pending = false;
        self.pending += 1;
        self.pending - 1
    }
}
