//! Getting a span of a file with its disk space, and providing what is missing for that: records or another file.

use super::Spiller;
use super::space::{Claim, Need, Space};
use crate::heap::map::MAP;
use crate::heap::policy;
use crate::heap::upkeep::Reclaimer;
use crate::limit::Notice;
use crate::os::backing::CHUNK;
use crate::os::spill::{Folder, Reason, SpillFile, children};
use crate::os::{self, Errno, Mapping, Span};
use crate::space::{Pieces, Shape, State};
use crate::sync::Relaxed;

/// How long after a refusal the disk is tried again.
const RETRY_NS: u64 = 1_000_000_000;
/// A zeroed block from this size takes released chunks, which need no clearing.
const FRESH_FROM: usize = 2 * CHUNK;

impl Spiller<'_> {
    /// Takes a span for a new block or slab, and returns it with the parts that it is made of. `enter` runs under the lock.
    #[inline(never)]
    pub(in crate::heap) fn place_spilled(
        &self,
        shape: Shape,
        zeroed: bool,
        enter: &dyn Fn(&mut Space, Span),
    ) -> Option<(Span, Pieces)> {
        let claim = self.claim(shape.worst_len(), &|space| space.take(shape, zeroed && shape.len >= FRESH_FROM))?;
        self.spill.with_space(|space| {
            space.confirm(&claim, self.upkeep().now());
            space.spans_out += 1;
            enter(space, claim.span);
        });
        self.after_spilling(&claim);
        Some((claim.span, claim.pieces))
    }

    /// Adds `tail` to the spilled block below it, if it is free. `enter` runs under the lock.
    #[inline(never)]
    pub(in crate::heap) fn extend_spilled(&self, tail: Span, enter: &dyn Fn(&mut Space)) -> bool {
        let Some(claim) = self.claim(0, &|space| space.take_tail(tail)) else { return false };
        // A fork may have sealed it meanwhile, but then together with the block.
        self.spill.with_space(|space| {
            space.confirm(&claim, self.upkeep().now());
            enter(space);
        });
        self.after_spilling(&claim);
        true
    }

    /// Returns a claim that has its disk space. A new file would need `len` bytes.
    fn claim(&self, len: usize, take: &dyn Fn(&mut Space) -> Result<Claim, Need>) -> Option<Claim> {
        let folder = self.spill.folder()?;
        let may_ask = || self.upkeep().clock.now_ns() >= self.spill.retry_at_ns.load(Relaxed);
        let claim = loop {
            match self.spill.with_space(take) {
                Ok(claim) => break claim,
                Err(Need::Records) => self.add_spill_records()?,
                Err(Need::File) if may_ask() => {
                    self.add_file(folder, len).map_err(|why| self.refuse(folder, why)).ok()?
                }
                Err(_) => return None,
            }
        };
        let reserve = || claim.fresh().try_for_each(|chunks| claim.file.disk.reserve(chunks));
        if claim.pieces.has(State::Released) {
            let was_asked = may_ask();
            if !was_asked || reserve().map_err(|why| self.refuse(folder, why)).is_err() {
                // SAFETY: the chunks are ours, and hold only zeros. A failed call may have taken some space.
                claim.fresh().filter(|_| was_asked).for_each(|chunks| _ = unsafe { claim.file.disk.punch(chunks) });
                self.spill.with_space(|space| space.cancel(&claim, self.upkeep().now()));
                return None;
            }
        }
        Some(claim)
    }

    pub(super) fn add_spill_records(&self) -> Option<()> {
        let wanted = |space: &mut Space| space.short_of_records().map(|extents| extents.table().next_segment_bytes());
        if let Some(bytes) = self.spill.with_space(wanted) {
            let segment = Mapping::new(bytes)?;
            drop(self.spill.with_space(|space| match space.short_of_records() {
                Some(extents) => extents.table().add_segment(segment),
                None => Some(segment),
            }));
        }
        Some(())
    }

    /// Adds a file that holds `len` bytes. All of a process's files together keep within `ulimit -f`.
    #[cold]
    #[inline(never)]
    fn add_file(&self, folder: Folder, len: usize) -> Result<(), Errno> {
        let own = |space: &mut Space| {
            space.files.all().iter().filter(|file| !file.is_inherited).map(|file| file.disk.span.len()).sum()
        };
        let (total, needed) = (self.spill.with_space(own), len.next_multiple_of(CHUNK));
        let most = SpillFile::size_limit()?.saturating_sub(total) / CHUNK * CHUNK;
        (needed <= most).then_some(()).ok_or(libc::EFBIG)?;
        let addresses = SpillFile::address_limit()?;
        let most = most.min(addresses.saturating_sub(total) / CHUNK * CHUNK);
        (needed <= most).then_some(()).ok_or(libc::ENOMEM)?;
        children::start_counting();
        self.spill.pager.note_other_files(!self.spill.has_files());
        let mut len = policy::file_len(total, addresses).max(2 * needed).min(most);
        let mut disk = loop {
            match SpillFile::create(folder, len) {
                // Addresses are limited, or the file system's files are.
                Err(libc::ENOMEM | libc::EFBIG) if len > needed => len = (len / 4).next_multiple_of(CHUNK).max(needed),
                made => break made?,
            }
        };
        let add = |space: &mut Space| {
            let is_added = space.open.room() > space.spans_out && space.files.add(disk);
            is_added.then(|| space.open.put(disk.span, State::Released))
        };
        if MAP.cover(disk.span).and_then(|()| self.spill.with_space(add)).is_none() {
            // SAFETY: nobody has seen the file.
            unsafe { disk.close(disk.span.start) };
            return Err(libc::ENOMEM);
        }
        Ok(())
    }

    #[cold]
    #[inline(never)]
    fn refuse(&self, folder: Folder, why: Errno) {
        self.spill.retry_at_ns.store(self.upkeep().clock.now_ns() + RETRY_NS, Relaxed);
        if self.limit.gauge().is_first(Notice::CannotSpill) {
            os::report(format_args!("cannot spill to {folder}: {}. The job goes on in RAM.", Reason(why)));
        }
    }

    fn after_spilling(&self, claim: &Claim) {
        if !claim.pieces.has(State::Released) {
            return;
        }
        if let Some(folder) = self.spill.folder().filter(|_| self.limit.gauge().is_first(Notice::Spilling)) {
            let limit = self.limit.level().limit >> 20;
            os::report(format_args!("near the memory limit of {limit} MiB: spilling to unnamed files in {folder}"));
        }
        if self.spill.needs_helper() && self.upkeep().reclaimer() == Reclaimer::Nobody {
            self.upkeep().ask_for_helper();
        }
        // The helper may be short of processor time.
        self.page_out();
    }
}
