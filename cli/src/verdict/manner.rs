//! Whether growth would go on. A leak does, and the working memory of one step of a job does not, however evenly it grew.

use super::causes::{Cause, Evidence};
use super::holders::Held;
use super::lines::Line;
use super::phases::Phases;
use super::{series, trend};
use crate::recording::{Gauge, Hold};

/// Growth that has gone on for longer is no rush, and a line that grew for longer is no single stage.
const RUSH_SECONDS: f64 = 30.0;
/// A call that has grown for longer is a job of its own, and leaks like one.
const CALL_SECONDS: f64 = 300.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Manner {
    Lasting,
    /// The job was level for most of its run, and then reached its limit within seconds.
    Rush,
    /// A call into a library holds it, and has not returned.
    OneCall,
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

/// Whether the memory goes when a call of the line returns. An object's attributes may outlive that.
fn is_in_one_call(line: &Line, Held { holder, share }: &Held) -> bool {
    let mut called = line.python.iter().take_while(|&place| Some(place) != line.line.as_ref());
    let is_held_by_call = match holder.by {
        Hold::Local | Hold::Temporary => {
            !holder.is_own && holder.name != "self" && called.any(|place| place.function == holder.function)
        }
        Hold::Stack => !line.python.is_empty() && holder.name == "the main thread",
        _ => false,
    };
    is_held_by_call && *share > 0.5
}

/// `lines` and `held_by` are the cause's.
pub fn of(cause: &Cause, phases: &Phases, lines: &[Line], held_by: &[Held]) -> Manner {
    let points = series::total(cause.frames, cause.term);
    let rise_seconds = trend::last_rise(trend::before_last_fall(&points)).map_or(0.0, trend::seconds);
    let share =
        |counts: &dyn Fn(&Line) -> bool| lines.iter().filter(|line| counts(line)).map(|line| line.share).sum::<f64>();
    let is_lasting = |line: &Line| line.rise_seconds >= (0.4 * rise_seconds).min(RUSH_SECONDS);
    let is_one_call = || lines.first().zip(held_by.first()).is_some_and(|(line, held)| is_in_one_call(line, held));
    match cause.term {
        Gauge::Live | Gauge::OutsideHeap if is_rush(cause, phases) == Some(true) => Manner::Rush,
        Gauge::Live if cause.evidence != Evidence::Total => Manner::Lasting,
        Gauge::Live if rise_seconds < CALL_SECONDS && is_one_call() => Manner::OneCall,
        Gauge::Live if lines.len() > 1 && share(&|_| true) >= 0.5 && share(&is_lasting) < 0.25 => Manner::Stages,
        _ => Manner::Lasting,
    }
}
