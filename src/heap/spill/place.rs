//! Getting a span of a file with its disk space, and providing what is missing for that: records or another file.

use super::Spiller;
use super::space::{Claim, Need, Space};
use crate::heap::map::MAP;
use crate::heap::policy::{self, RESERVED_BELOW};
use crate::heap::upkeep::Reclaimer;
use crate::limit::{Disk, Notice};
use crate::os::backing::CHUNK;
use crate::os::spill::{Folder, OVER_ITS_LIMIT, OVER_ITS_SHARE, Reason, SpillFile, try_folder};
use crate::os::{self, Errno, Mapping, Span};
use crate::settings;
use crate::space::{Pieces, Shape, State};
use crate::sync::Relaxed;

/// How long after a refusal the disk is tried again.
const RETRY_NS: u64 = 1_000_000_000;
/// A zeroed block from this size takes released chunks, which need no clearing.
const FRESH_FROM: usize = 2 * CHUNK;
/// The refusal of such a block says little about the next ones.
const GIANT_FROM: usize = 32 * CHUNK;

impl Spiller<'_> {
    /// Takes a span for a new block or slab, and returns it with the parts that it is made of. `enter` runs under the lock.
    #[inline(never)]
    pub(in crate::heap) fn place_spilled(
        &self,
        shape: Shape,
        zeroed: bool,
        enter: &dyn Fn(&mut Space, Span),
    ) -> Option<(Span, Pieces)> {
        let reserves = !zeroed && shape.len < RESERVED_BELOW;
        let claim =
            self.claim(shape.worst_len(), reserves, &|space| space.take(shape, zeroed && shape.len >= FRESH_FROM))?;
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
        let Some(claim) = self.claim(tail.len(), false, &|space| space.take_tail(tail)) else { return false };
        // A fork may have sealed it meanwhile, but then together with the block.
        self.spill.with_space(|space| {
            space.confirm(&claim, self.upkeep().now());
            enter(space);
        });
        self.after_spilling(&claim);
        true
    }

    /// Returns a claim of about `len` bytes, for which the disk has room. With `reserves`, it also has its space.
    fn claim(&self, len: usize, reserves: bool, take: &dyn Fn(&mut Space) -> Result<Claim, Need>) -> Option<Claim> {
        let folder = self.spill.folder()?;
        let may_ask = || {
            len.max(CHUNK) < self.spill.refused.load(Relaxed)
                || self.upkeep().clock.now_ns() >= self.spill.retry_at_ns.load(Relaxed)
        };
        if len >= GIANT_FROM {
            // A claim that is cancelled still counts as used by the pager and by core dumps.
            let idle = self.spill.with_space(|space| space.open.bytes(State::Idle));
            may_ask()
                .then(|| self.check_room(folder, len.saturating_sub(idle)))?
                .map_err(|why| self.refuse(folder, len, why))
                .ok()?;
        }
        let claim = loop {
            match self.spill.with_space(take) {
                Ok(claim) => break claim,
                Err(Need::Records) => self.add_spill_records()?,
                Err(Need::File) if may_ask() => {
                    let added = self.check_room(folder, len).and_then(|()| self.add_file(folder, len));
                    added.map_err(|why| self.refuse(folder, len, why)).ok()?
                }
                Err(_) => return None,
            }
        };
        let prepare = || {
            let is_open = self.spill.exclusively(|| claim.fresh().try_for_each(|chunks| claim.file.disk.open(chunks)));
            may_ask()
                && is_open
                    .and_then(|()| self.ask_disk(folder, &claim, reserves))
                    .map_err(|why| self.refuse(folder, len, why))
                    .is_ok()
        };
        if claim.pieces.has(State::Released) && !prepare() {
            self.spill.with_space(|space| space.cancel(&claim, self.upkeep().now()));
            self.report_disk();
            return None;
        }
        Some(claim)
    }

    /// For the released chunks of a claim. Only an attempt to reserve space tells of a quota, so one is always made.
    #[inline(never)]
    fn ask_disk(&self, folder: Folder, claim: &Claim, reserves: bool) -> Result<(), Errno> {
        let disk = &claim.file.disk;
        self.check_room(folder, 0)?;
        let tried =
            || claim.fresh().flat_map(|chunks| chunks.pieces(CHUNK)).take(if reserves { usize::MAX } else { 1 });
        let result = tried().try_for_each(|chunk| disk.reserve(chunk));
        // SAFETY: the chunks are ours, and hold only zeros. A failed call may have taken some space.
        tried().filter(|_| result.is_err() || !reserves).for_each(|chunk| _ = unsafe { disk.punch(chunk) });
        result
    }

    /// Tells the job what this process's own files hold, and how much of that has no space yet. Returns the job's sums.
    #[inline(never)]
    pub(in crate::heap) fn report_disk(&self) -> [usize; 2] {
        let own = self.each_file().filter(|file| !file.is_inherited);
        let sums = own.fold([0; 2], |[held, unwritten], file| {
            [held + file.held, unwritten + file.held.saturating_sub(file.disk.disk_bytes())]
        });
        self.limit.gauge().job.report_on_disk(sums)
    }

    /// Fails if the job's files would take too much with `more` bytes.
    #[inline(never)]
    fn check_room(&self, folder: Folder, more: usize) -> Result<(), Errno> {
        let ([held, unwritten], [bytes, free]) = (self.report_disk().map(|bytes| bytes + more), folder.disk()?);
        let disk = Disk { bytes, free, limit: settings::spill_limit(), held, unwritten };
        match disk.room_on_disk() {
            _ if disk.room_in_limit() < 0 => Err(OVER_ITS_LIMIT),
            0.. => Ok(()),
            _ if disk.limit == 0 && free > unwritten => Err(OVER_ITS_SHARE),
            _ => Err(libc::ENOSPC),
        }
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
        if !self.spill.is_folder_tried.load(Relaxed) {
            try_folder(folder)?;
            self.spill.is_folder_tried.store(true, Relaxed);
        }
        self.expect_failures(folder);
        self.spill.pager.note_other_files(!self.spill.has_files());
        if total == 0 {
            self.note_earlier_pins();
        }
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
            unsafe {
                disk.close_unsealed(disk.span.start);
                disk.close();
            }
            return Err(libc::ENOMEM);
        }
        Ok(())
    }

    #[cold]
    #[inline(never)]
    fn refuse(&self, folder: Folder, len: usize, why: Errno) {
        self.spill.refused.store(len, Relaxed);
        self.spill.retry_at_ns.store(self.upkeep().clock.now_ns() + RETRY_NS, Relaxed);
        let (gauge, why) = (self.limit.gauge(), Reason(why));
        if len < GIANT_FROM && gauge.is_first(Notice::CannotSpill) {
            os::report(format_args!("cannot spill to {folder}: {why}. The job goes on in RAM."));
        } else if len >= GIANT_FROM && gauge.is_first(Notice::CannotSpillBlock) {
            os::report(format_args!(
                "cannot spill a block of {} MiB to {folder}: {why}. It is tried in RAM.",
                len >> 20
            ));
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
