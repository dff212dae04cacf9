//! Choosing the idle pages that have gone unused.

use super::{Pages, Release};
use crate::os::Span;
use crate::pool::source::{CHUNK, Style};
use crate::space::Tour;

/// The most that is chosen, and the most extents that are looked at, while the lock is held once.
const MAX_BYTES: usize = 16 * CHUNK;
const VISITS: usize = 64;

/// One pass over the idle extents.
pub(in crate::pool) struct Sweep {
    tour: Tour,
    /// The ticks for which a page has to have been idle.
    age: u32,
    /// Bounds the pass while other threads keep freeing.
    bytes_left: usize,
}

impl Pages {
    /// The bytes that a sweep could release.
    pub(in crate::pool) fn idle(&self) -> usize {
        self.committed - self.held
    }

    pub(in crate::pool) fn begin_sweep(&self, age: u32) -> Sweep {
        let age = if self.committed > self.limit { 0 } else { age };
        Sweep { tour: Tour::down_to(self.traits.page), age, bytes_left: self.idle() }
    }

    /// Takes out the next spans to release, if the sweep has not ended.
    pub(in crate::pool) fn choose_old(&mut self, sweep: &mut Sweep) -> Option<Vec<Release>> {
        let (mut chosen, mut bytes) = (Vec::new(), 0);
        for _ in 0..VISITS {
            let Some(idle) = self.extents.visit(&mut sweep.tour).filter(|_| sweep.bytes_left > 0) else {
                sweep.bytes_left = 0;
                return Some(chosen).filter(|chosen| !chosen.is_empty());
            };
            let span = self.old_part(idle.span, sweep.age);
            if !span.is_empty() {
                self.cut_out(idle, span);
                sweep.tour.revisit();
                sweep.bytes_left = sweep.bytes_left.saturating_sub(span.len());
                chosen.push(span.into());
                bytes += span.len();
            }
            if bytes >= MAX_BYTES {
                break;
            }
        }
        Some(chosen)
    }

    /// The lowest run of old pages in `idle`.
    fn old_part(&mut self, idle: Span, age: u32) -> Span {
        let (pages, now) = (self.releasable(idle, self.traits.page), self.now);
        if pages.is_empty() {
            return pages;
        }
        let is_old = |stamp: &u32| now.wrapping_sub(*stamp) >= age;
        let stamps = self.regions.stamps(pages);
        if self.traits.style == Style::Segmented {
            return if stamps.iter().all(is_old) { pages } else { Span::EMPTY };
        }
        let young = stamps.iter().take_while(|stamp| !is_old(stamp)).count();
        let old = stamps[young..].iter().take(MAX_BYTES / CHUNK).take_while(|stamp| is_old(stamp)).count();
        Span::at(pages.outer(CHUNK).start + young * CHUNK, old * CHUNK).overlap(pages).inner(self.traits.page)
    }

    /// Takes back the spans of a sweep, and returns how many bytes went. Those no longer count towards the recent peak.
    pub(in crate::pool) fn finish_sweep(&mut self, releases: Vec<Release>) -> usize {
        let before = self.committed;
        for release in releases {
            self.committed -= release.span.len();
            self.put_after_release(release);
        }
        self.peak_in_use = self.peak_in_use.min(self.committed);
        before - self.committed
    }
}
