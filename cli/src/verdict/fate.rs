//! Whether the job ran out of memory, or is about to.

use super::words;
use crate::recording::{Limit, Limiter, Recording};
use serde::Serialize;

/// A job that was this close to its limit in the last frame, or so recently, was near it at the end.
const NEAR_SHARE: u64 = 10;
const RECENT_MS: u64 = 5000;
/// A smaller job that gets `SIGKILL` was hardly killed for its size.
const LEAST_SUSPECT_BYTES: u64 = 64 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Fate {
    /// The kernel has counted a kill for memory, or the job has passed its stated limit.
    OomKill,
    /// It was near its limit when it got `SIGKILL`, or when the recording ends.
    LikelyOomKill,
    /// It got `SIGKILL`, and nothing says why.
    Sigkill,
    /// It is still running.
    NearLimit,
}

#[derive(Debug, Serialize)]
pub struct OutOfMemory {
    pub how: Fate,
    pub limit: Option<Limit>,
    pub summary: String,
}

pub fn find(recording: &Recording) -> Option<OutOfMemory> {
    let last = recording.frames.last();
    let now = last.and_then(|frame| frame.limits.iter().copied().find(|limit| limit.of.is_host_memory()));
    let is_recent = |&(ms, _): &(u64, Limit)| last.is_none_or(|last| ms.saturating_add(RECENT_MS) >= last.ms);
    let is_close = |limit: &Limit| recording.near_limit.is_some() && limit.free_bytes < limit.bytes / NEAR_SHARE;
    let near = recording.near_limit.filter(is_recent).map(|(_, limit)| limit).or(now.filter(is_close));
    let end = recording.ending();
    let (has_failed, is_killed) = end.exit.map_or((true, false), |exit| (exit.code != Some(0), exit.is_by_sigkill()));
    // A cgroup's count includes the neighbours', so a job that ended well has to have been near the limit itself.
    let how = if end.oom_kills > 0 && (has_failed || recording.near_limit.is_some()) {
        Fate::OomKill
    } else if near.is_some() && recording.is_running {
        Fate::NearLimit
    } else if near.is_some() && (is_killed || recording.end.is_none()) {
        Fate::LikelyOomKill
    } else {
        (is_killed && end.peak_bytes >= LEAST_SUSPECT_BYTES).then_some(Fate::Sigkill)?
    };
    let limit = near.or(now).filter(|_| how != Fate::Sigkill);
    let at = limit.map_or("its limit".to_owned(), words::limit);
    let summary = match how {
        Fate::OomKill if limit.is_some_and(|limit| limit.of == Limiter::Stated && limit.free_bytes == 0) => {
            format!("millpond killed the job for memory, at {at}, as a cgroup would have.")
        }
        Fate::OomKill if is_killed => format!("The kernel killed the job for memory, at {at}."),
        Fate::OomKill => format!("The kernel killed {} of the job's processes for memory, at {at}.", end.oom_kills),
        Fate::LikelyOomKill if is_killed => format!("The job was killed close to {at}, most likely for memory."),
        Fate::LikelyOomKill => {
            format!("The run ends close to {at}, so it was most likely killed for memory, and millpond with it.")
        }
        Fate::Sigkill => {
            "The job was killed by SIGKILL, perhaps for memory: the kernel counted no such kill here.".to_owned()
        }
        Fate::NearLimit => format!("The job is close to {at}, and may be killed for memory."),
    };
    Some(OutOfMemory { how, limit, summary })
}
