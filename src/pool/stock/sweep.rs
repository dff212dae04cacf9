//! Choosing the idle pages that have gone unused.

use super::{Pages, Release};
use crate::os::Span;
use crate::pool::source::{CHUNK, Style};
use crate::space::{Sweep, highest_run};

/// The most that is chosen while the lock is held once.
const MAX_BYTES: usize = 16 * CHUNK;
const MAX_SPANS: usize = 64;

impl Pages {
    /// The bytes that a sweep could release.
    #[cfg(native)]
    pub(in crate::pool) fn idle(&self) -> usize {
        self.committed - self.held
    }

    pub(in crate::pool) fn begin_sweep(&self, age: u32) -> Sweep {
        Sweep::new(if self.is_over_budget() { 0 } else { age as u8 }, self.traits.page)
    }

    /// Takes out the next spans to release, if the sweep has not ended.
    pub(in crate::pool) fn choose_old(&mut self, sweep: &mut Sweep) -> Option<Vec<Release>> {
        (!sweep.is_done()).then_some(())?;
        let (mut chosen, mut bytes, age) = (Vec::new(), 0, sweep.age);
        while bytes < MAX_BYTES && chosen.len() < MAX_SPANS {
            let old_part = |idle: Span| {
                let is_old = |piece: Span| self.regions.used_at(piece.start).age(self.now) >= age;
                if self.traits.style != Style::Segmented {
                    return highest_run(idle.inner(self.traits.page), CHUNK, MAX_BYTES, is_old).inner(self.traits.page);
                }
                let is_whole = self.segments.get(&idle.start) == Some(&idle.len());
                if is_whole && idle.pieces(CHUNK).all(is_old) { idle } else { Span::EMPTY }
            };
            let Some((idle, span)) = sweep.step(&mut self.extents, old_part) else { break };
            self.cut_out(idle, span);
            chosen.push(span.into());
            bytes += span.len();
        }
        Some(chosen).filter(|chosen| !chosen.is_empty() || !sweep.is_done())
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
