//! What a job that may spill is limited by.

use super::words;
use crate::recording::{Frame, Gauge, Limit, Limiter, Recording};
use bytesize::ByteSize;

/// In older recordings the room is all that is free, of which heaps left up to this much.
const FULL_DISK_BYTES: u64 = 300 << 20;

fn disk(frame: &Frame) -> Option<&Limit> {
    frame.limits.iter().find(|limit| limit.of == Limiter::Disk)
}

/// Whether the growth of `term` goes to the disk, once the job is near its limit.
pub fn goes_to_disk(frame: &Frame, term: Gauge) -> bool {
    let has_room = |disk: &Limit| disk.free_bytes > FULL_DISK_BYTES.min(disk.bytes / 40);
    matches!(term, Gauge::Live | Gauge::Stranded) && disk(frame).is_some_and(has_room)
}

/// Names the memory that cannot spill, if that has filled the limit.
pub fn what_cannot_spill(recording: &Recording) -> Option<String> {
    let host = |frame: &Frame| frame.limits.iter().copied().find(|limit| limit.of.is_host_memory());
    let frames = recording.frames.iter().filter(|frame| disk(frame).is_some());
    let terms = [Gauge::OutsideHeap, Gauge::SharedMemory, Gauge::CopyOnWrite];
    let stuck = |frame: &&Frame| terms.map(|term| frame.mean.get(term)).iter().sum::<u64>();
    let frame = frames.max_by_key(stuck)?;
    let limit = host(frame).filter(|limit| recording.near_limit.is_some() && stuck(&frame) > limit.bytes / 5)?;
    let term = terms.into_iter().max_by_key(|&term| frame.mean.get(term))?;
    let largest = frame.processes.iter().max_by_key(|row| row.2.get(term));
    let owner = largest.and_then(|row| recording.owners.get(&(row.1, term)));
    let setting = owner.filter(|_| term == Gauge::OutsideHeap).and_then(words::own_setting);
    let what = match term {
        Gauge::SharedMemory => "shared or pinned memory",
        Gauge::CopyOnWrite => "pages that forked workers have copied",
        _ => "memory that never passed through malloc",
    };
    let owner = owner.map(|owner| format!(" ({})", words::owner(owner))).unwrap_or_default();
    let (bytes, limit) = (ByteSize(frame.mean.get(term)), words::limit(limit));
    let note = format!("{bytes} of {limit} is {what}{owner}, which cannot spill.");
    Some([note.as_str()].into_iter().chain(setting).collect::<Vec<_>>().join(" "))
}

/// For a job that was killed for memory: says so if much of that could have spilled.
pub fn what_could_spill(recording: &Recording) -> Option<String> {
    let frame = recording.frames.iter().max_by_key(|frame| frame.mean.held())?;
    let bytes = frame.mean.get(Gauge::Live) + frame.mean.get(Gauge::Stranded);
    (disk(frame).is_none() && bytes > frame.mean.held() / 2).then(|| {
        "Most of its memory was on the heap. With --spill DIR, that goes to the disk near the limit, and the job can finish.".into()
    })
}
