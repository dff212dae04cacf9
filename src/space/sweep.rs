//! Choosing idle pages: those that have gone unused, and those that give way to a new block. The heap and the pools both do so here.

use super::{Extent, Extents, State, Tags, Tour};
use crate::os::Span;

/// How many extents, and how many chunks of each, are looked at while a lock is held once.
const VISITS: usize = 64;
const CHUNKS_PER_VISIT: usize = 4096;

/// The tick at which a chunk was last used. It wraps, which can only put a release off by a few ticks.
#[derive(Clone, Copy, Default)]
pub(crate) struct Stamp(pub(crate) u8);

impl Stamp {
    pub(crate) fn of(tick: u32) -> Self {
        Self(tick as u8)
    }

    pub(crate) fn age(self, now: u32) -> u8 {
        (now as u8).wrapping_sub(self.0)
    }
}

/// The highest run in `idle` whose pieces `go`, cut to about `most` bytes. A piece is what it has of one `chunk`.
pub(crate) fn highest_run(idle: Span, chunk: usize, most: usize, goes: impl Fn(Span) -> bool) -> Span {
    let piece_below = |end: usize| (end > idle.start).then(|| Span::at(end - 1, 1).outer(chunk).overlap(idle));
    let pieces = core::iter::successors(piece_below(idle.end), |above| piece_below(above.start));
    let mut going = pieces.take(CHUNKS_PER_VISIT).skip_while(|&piece| !goes(piece)).take_while(|&piece| goes(piece));
    let mut run = going.next().unwrap_or(Span::EMPTY);
    while let Some(piece) = going.next().filter(|_| run.len() < most) {
        run.start = piece.start;
    }
    run
}

/// One pass over the idle extents, which is made in steps while other threads change them.
#[derive(Clone, Copy)]
pub(crate) struct Sweep {
    tour: Tour,
    /// The ticks for which a page has to have been idle.
    pub(crate) age: u8,
    /// Bounds the pass where releases fail, or other threads keep freeing. It is set in the first step.
    bytes_left: Option<usize>,
}

impl Sweep {
    /// Over the extents that have about `min_len` bytes or more.
    pub(crate) fn new(age: u8, min_len: usize) -> Self {
        Self { tour: Tour::over(State::Idle, min_len), age, bytes_left: None }
    }

    pub(crate) fn is_done(&self) -> bool {
        self.bytes_left == Some(0)
    }

    /// The next span that `part` finds in an extent, for the caller to take out. `None` after a bounded search.
    pub(crate) fn step<T: Tags>(
        &mut self,
        extents: &mut Extents<T>,
        mut part: impl FnMut(Span) -> Span,
    ) -> Option<(Extent, Span)> {
        let bytes_left = self.bytes_left.get_or_insert(extents.bytes(State::Idle));
        for _ in 0..VISITS {
            let Some(idle) = extents.visit(&mut self.tour).filter(|_| *bytes_left > 0) else {
                *bytes_left = 0;
                break;
            };
            let span = part(idle.span);
            if !span.is_empty() {
                *bytes_left = bytes_left.saturating_sub(span.len());
                if span != idle.span {
                    self.tour.revisit();
                }
                return Some((idle, span));
            }
        }
        None
    }
}

/// Up to `wanted` bytes from the top of the first of `idle` that has a `usable` part. Blocks are cut from the bottom.
pub(crate) fn donor(
    idle: impl Iterator<Item = Extent>,
    wanted: usize,
    usable: impl Fn(Span) -> Span,
) -> Option<(Extent, Span)> {
    let (idle, span) = idle.map(|idle| (idle, usable(idle.span))).find(|(_, span)| !span.is_empty())?;
    Some((idle, Span { start: span.end - wanted.min(span.len()), ..span }))
}
