//! Whether growth would go on. A leak does, and the working memory of one step of a job does not, however evenly it grew.

use super::causes::{Cause, Evidence};
use super::finding::Finding;
use super::holders::Held;
use super::lines::{self, Line, Lines};
use super::phases::Phases;
use super::series;
use super::trend::{self, Point};
use crate::recording::{Frame, Gauge, Hold, LongCall, Recording, authors};

/// Growth that has gone on for longer is no rush, and a line that grew for longer is no single stage.
const RUSH_SECONDS: f64 = 30.0;
/// A call that has grown for longer is a job of its own, and leaks like one.
const CALL_SECONDS: f64 = 300.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Manner {
    Lasting,
    /// The job was level for most of its run, and then reached its limit within seconds.
    Rush,
    /// It is the working memory of one call into a library.
    OneCall {
        has_returned: bool,
    },
    /// One line after another added its part, as in a script with no loop.
    Stages,
}

fn is_rush(cause: &Cause, phases: &Phases) -> Option<bool> {
    let climb = phases.climb?;
    let points = series::total(climb, cause.term);
    let is_large = cause.bytes > climb.first()?.low.held().max(climb.last()?.low.held() / 2);
    let longest = (trend::GRADUAL_SHARE * trend::seconds(&points)).min(RUSH_SECONDS);
    Some(is_large && trend::seconds(trend::last_rise(&points)?) < longest)
}

/// Whether the memory goes when a call of the line returns. An object's attributes may outlive that, and an installed
/// package's `main` is a program of its own.
fn is_in_one_call(line: &Line, Held { holder, share }: &Held) -> bool {
    let mut called = line.python.iter().take_while(|&place| Some(place) != line.line.as_ref());
    let is_held_by_call = match holder.by {
        Hold::Local | Hold::Temporary => {
            !holder.is_own && holder.name != "self" && called.any(|place| place.function == holder.function)
        }
        Hold::Stack => !line.python.is_empty() && holder.name == "the main thread",
        _ => false,
    };
    let is_program =
        line.python.iter().any(|place| place.function.as_deref() == Some("main") && !authors::is_users(place));
    is_held_by_call && *share > 0.5 && !is_program
}

/// The call of the line in which most of the rise took place. It has to do where there was no time to find a holder.
fn long_call(recording: &Recording, line: &Line, rise: &[Point]) -> Option<LongCall> {
    let (from, until, place) = (rise.first()?.0, rise.last()?.0, line.line.as_ref()?);
    let covers = |call: &&LongCall| {
        let ended = call.until_ms.map_or(until, |ms| ms as f64 / 1000.0);
        ended.min(until) - from.max(call.from_ms as f64 / 1000.0) >= 0.7 * (until - from)
    };
    recording.calls.iter().filter(covers).find(|call| lines::python_line(recording, call.site) == Some(place)).copied()
}

/// Whether most of the growth is that of several lines, each of which rose during a small part of it.
fn is_in_stages(total: &[Point], frames: &[Frame], all_lines: &Lines) -> bool {
    let rise = |points: &[Point]| {
        let points = trend::before_last_fall(points);
        Some((points.last()?.1 - points.first()?.1, trend::seconds(trend::last_rise(points)?)))
    };
    let Some((bytes, seconds)) = rise(total) else { return false };
    let is_stage = |stage: &(f64, f64)| stage.0 >= bytes / 50.0 && stage.1 < (0.4 * seconds).min(RUSH_SECONDS);
    let stages: Vec<_> = all_lines.heap_series(frames).filter_map(|points| rise(&points)).filter(is_stage).collect();
    stages.len() > 1 && stages.iter().map(|stage| stage.0).sum::<f64>() >= 0.7 * bytes
}

/// Whether it lies in several variables that have one large value each, and piles up in none. Their lines may all call one function.
fn is_in_variables(held_by: &[Held]) -> bool {
    let is_variable = |held: &&Held| held.holder.is_own && held.holder.entry.is_empty() && !held.holder.is_chain;
    let is_namespace =
        |held: &Held| held.holder.by == Hold::Global && held.holder.path.is_empty() && !held.holder.is_growing;
    held_by
        .first()
        .is_some_and(|first| is_namespace(first) || held_by.iter().filter(is_variable).count() == held_by.len().max(3))
}

/// `finding` is the cause's. `is_freed` if the job has freed the memory since.
pub fn of(
    cause: &Cause,
    finding: &Finding,
    is_freed: bool,
    recording: &Recording,
    phases: &Phases,
    all_lines: &Lines,
) -> Manner {
    let points = series::total(cause.frames, cause.term);
    let rise = trend::last_rise(trend::before_last_fall(&points)).unwrap_or_default();
    let line = finding.lines.first().filter(|_| trend::seconds(rise) < CALL_SECONDS);
    let has_returned = line.and_then(|line| match finding.held_by.first() {
        Some(held) => is_in_one_call(line, held)
            .then_some(is_freed || long_call(recording, line, rise).is_some_and(|call| call.until_ms.is_some())),
        None => Some(long_call(recording, line, rise)?.until_ms.is_some()),
    });
    match (cause.term, has_returned) {
        (Gauge::Live | Gauge::OutsideHeap, _) if is_rush(cause, phases) == Some(true) => Manner::Rush,
        _ if cause.evidence == Evidence::Call => Manner::OneCall { has_returned: true },
        (Gauge::Live, _) if cause.evidence != Evidence::Total => Manner::Lasting,
        (Gauge::Live, Some(has_returned)) => Manner::OneCall { has_returned },
        (Gauge::Live, None) if is_in_stages(&points, cause.frames, all_lines) || is_in_variables(&finding.held_by) => {
            Manner::Stages
        }
        _ => Manner::Lasting,
    }
}
