//! What the main thread of a job's first process is doing: staying in one call while memory grows, or exiting.

use super::sites::Sites;
use super::stacks::Stack;
use crate::recording::{LongCall, Record, Recorder};
use std::sync::Arc;

/// A call is recorded once its stack has been the same for this long, at this many samples, with this much growth.
const LEAST_CALL_MS: u64 = 500;
const LEAST_SAMPLES: u32 = 5;
const LEAST_GROWTH: u64 = 32 << 20;
/// A stack that is read while it changes can seem empty, so an exit takes two samples.
const EXIT_SAMPLES: u32 = 2;
/// A program that embeds Python goes in and out of it, so its exits are no longer recorded after this many.
const MAX_EXITS: u32 = 3;

/// Samples in a row that had the same Python stack, or none.
#[derive(Default)]
struct Streak {
    stack: Option<u64>,
    from_ms: u64,
    live_at_start: u64,
    samples: u32,
    recorded: Option<LongCall>,
}

#[derive(Default)]
pub struct MainThread {
    streak: Streak,
    has_run_python: bool,
    exits: u32,
}

impl MainThread {
    /// Takes in a sample, with the job's live bytes.
    pub fn update(
        &mut self,
        ms: u64,
        live: u64,
        stack: Option<Arc<Stack>>,
        sites: &mut Sites,
        recorder: &mut Recorder,
    ) {
        let id = stack.as_ref().map(|stack| stack.id);
        if id != self.streak.stack {
            let ended = std::mem::replace(
                &mut self.streak,
                Streak { stack: id, from_ms: ms, live_at_start: live, ..Streak::default() },
            );
            ended
                .recorded
                .into_iter()
                .for_each(|call| recorder.remark(Record::Call(LongCall { until_ms: Some(ms), ..call })));
            self.has_run_python = true;
            if recorder.recording.exiting_ms.is_some() {
                recorder.push(Record::Exiting(None));
            }
        }
        let streak = &mut self.streak;
        streak.samples = streak.samples.saturating_add(1);
        let is_long = streak.samples >= LEAST_SAMPLES && ms >= streak.from_ms + LEAST_CALL_MS;
        match stack {
            Some(stack)
                if is_long
                    && streak.recorded.is_none()
                    && live >= streak.live_at_start + LEAST_GROWTH
                    && recorder.site_share() < 1.0 =>
            {
                let call = LongCall { from_ms: streak.from_ms, until_ms: None, site: sites.record(&stack, recorder) };
                recorder.remark(Record::Call(*streak.recorded.insert(call)));
            }
            None if self.has_run_python && streak.samples == EXIT_SAMPLES && self.exits < MAX_EXITS => {
                self.exits += 1;
                recorder.push(Record::Exiting(Some(streak.from_ms)));
            }
            _ => {}
        }
    }
}
