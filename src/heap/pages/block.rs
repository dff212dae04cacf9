//! The life of a large block or a slab on its span: placing, resizing, moving and freeing it.

use super::arena::{Arena, Fate, Lease, Need, Role, ZoneId, ZoneKind};
use super::{Forecast, Pages, Placed, Request};
use crate::heap::map::MAP;
use crate::heap::misuse::bad_free;
use crate::heap::policy::{HELPER_FROM, SizeRange, Supply, WORTH_RELEASING};
use crate::heap::upkeep::Reclaimer;
use crate::os::Span;
use crate::os::backing::{CHUNK, Move};
use crate::settings;
use crate::space::{BadFree, granule_runs};

/// A large block, with what the page map holds about it.
#[derive(Clone, Copy)]
pub(in crate::heap) struct Block {
    /// Its usable bytes.
    pub(in crate::heap) span: Span,
    pub(in crate::heap) zone: ZoneId,
    /// The count of forks when it was made.
    forks: u8,
    /// The range that it is measured with.
    range: Option<SizeRange>,
}

impl Block {
    #[inline]
    pub(in crate::heap) fn of(span: Span) -> Self {
        let zone = ZoneId::at(span.start).unwrap_or_else(|| bad_free(BadFree::AlreadyFree, span.start));
        let [forks, range] = MAP.notes(zone.kind.padded(span).end);
        Self { span, zone, forks, range: SizeRange::unpack(range) }
    }

    /// For a block that the pages of `old` have moved to.
    pub(in crate::heap) fn take_age_of(self, old: Self) {
        MAP.set_large(self.span, self.zone.kind.padded(self.span).end, [old.forks, SizeRange::pack(self.range)]);
    }

    #[inline]
    fn enter(self, lease: Lease) {
        MAP.set_large(self.span, lease.span().end, [self.forks, SizeRange::pack(self.range)]);
        lease.suspend();
    }

    /// Under its arena's lock, so that of two racing frees one is caught.
    #[inline]
    fn leave(self) -> Lease {
        if MAP.large(self.span.start) != Some(self.span) {
            bad_free(BadFree::AlreadyFree, self.span.start);
        }
        MAP.clear_large(self.span.start);
        Lease::resume(self.zone.kind, self.zone.kind.padded(self.span), Role::Block(self.span.len()))
    }
}

impl Pages {
    /// A new block, which is entered in the page map, or a slab.
    #[inline(never)]
    pub(in crate::heap) fn alloc(&self, request: &Request, placed: &mut Placed) -> Option<()> {
        let lease = self.place(None, request, placed)?;
        if request.is_slab {
            lease.suspend();
        } else {
            Block { span: placed.span, zone: placed.zone, forks: self.upkeep.forks(), range: placed.range }
                .enter(lease);
        }
        Some(())
    }

    /// Ends the measuring of a block that is to grow, and says what to expect of the addition that `request` asks for.
    ///
    /// # Safety
    /// Rule 1 (one owner): the block is the caller's.
    #[inline(never)]
    pub(in crate::heap) unsafe fn prepare_growth(&self, block: &mut Block, request: &Request) -> Forecast {
        let (index, range) = (block.zone.arena, block.range.take());
        let end = |arena: &mut Arena| {
            range.inspect(|&range| arena.meter.note_freed(range, block.span.len(), true));
            block.enter(block.leave());
            let stays_unwritten = request.range.is_some_and(|range| arena.meter.is_untouched(range));
            (arena.supply(request, true), stays_unwritten, arena.sparse_zone(request.range))
        };
        // SAFETY: the caller's promise.
        let (supply, stays_unwritten, sparse_zone) =
            unsafe { self.end_probes((index, range), (block.span, true), end) };
        let supply = supply.unwrap_or_else(|look| self.supply_after(index, look, request));
        Forecast { supply, stays_unwritten, sparse_zone }
    }

    /// Whether a large block is in RAM, and those like it have much less than `part` written.
    pub(in crate::heap) fn leaves_unwritten(&self, span: Span, part: usize) -> bool {
        let known = ZoneId::at(span.start).and_then(|zone| Some((zone.arena, Block::of(span).range?)));
        known.is_some_and(|(index, range)| {
            self.with_arena(index, |arena| arena.meter.leaves_unwritten(range, span.len(), part))
        })
    }

    /// Whether blocks like the requested one stay unwritten, or may, and are too many to spend resident pages on.
    pub(in crate::heap) fn expects_waste(&self, request: &Request) -> bool {
        let index = self.own_arena();
        let (supply, is_piling_up) = self.with_arena(index, |arena| {
            (arena.supply(request, true), request.range.is_some_and(|range| arena.meter.is_piling_up(range)))
        });
        match supply.unwrap_or_else(|look| self.supply_after(index, look, request)) {
            Supply::Dense => false,
            Supply::Idle => is_piling_up,
            Supply::Fresh => true,
        }
    }

    fn supply_after(&self, index: u8, look: Need, request: &Request) -> Supply {
        self.provide(index, look, request);
        self.with_arena(index, |arena| arena.supply(request, false)).unwrap_or(Supply::Fresh)
    }

    /// Makes a block as long as the request, if the addresses above it are free.
    #[inline(never)]
    pub(in crate::heap) fn extend(&self, block: Block, request: &Request, placed: &mut Placed) -> Option<()> {
        let (tail, span) = (self.place(Some((block.zone, block.span)), request, placed)?, placed.span);
        self.with_zone(block.zone, |zone| {
            let mut lease = block.leave();
            zone.join(&mut lease, tail, Role::Block(span.len()));
            Block { span, range: request.range, ..block }.enter(lease);
        });
        Some(())
    }

    /// Shortens a block to `len` bytes, or with 0 frees it. Returns the idle bytes of its arena.
    ///
    /// # Safety
    /// Rule 1 (one owner): the block is the caller's, which gives up the rest of it.
    #[inline]
    pub(in crate::heap) unsafe fn cut_back(&self, block: Block, len: usize) -> usize {
        let (id, kept) = (block.zone, Block { span: Span::at(block.span.start, len), ..block });
        let (padded, cut) = (id.kind.padded(block.span), Span { start: kept.span.end, ..block.span });
        let part = Span { start: if len == 0 { padded.start } else { id.kind.padded(kept.span).end }, ..padded };
        // Pages that a fork shared are copied at the next write, which costs more than new ones.
        let keeps_nothing = settings::idle_ms() == 0;
        let is_unwanted = part.len() >= WORTH_RELEASING && (keeps_nothing || block.forks != self.upkeep.forks());
        let put_back = |arena: &mut Arena| {
            arena.note_freed(block.range, cut.len(), id.kind, part);
            let (zone, mut lease) = (arena.zone(id.kind), block.leave());
            if len > 0 {
                let rest = zone.split(&mut lease, part.start, Role::Pages);
                zone.recast(&mut lease, Role::Block(len));
                kept.enter(core::mem::replace(&mut lease, rest));
            }
            let unwanted = if is_unwanted {
                Some(lease)
            } else {
                zone.finish(lease, Fate::Idle(0));
                None
            };
            (arena.idle(), unwanted)
        };
        // SAFETY: the caller's promise.
        let (idle, mut unwanted) = unsafe { self.end_probes((id.arena, block.range), (cut, true), put_back) };
        if unwanted.is_some() {
            self.release_batch(id, false, &mut |arena, batch| {
                unwanted.take().into_iter().for_each(|lease| arena.put_and_choose(lease, keeps_nothing, batch));
            });
        }
        self.after_free(id.arena, part.len(), idle)
    }

    /// Whether the kernel's limit on mappings leaves room to move a block's pages.
    pub(in crate::heap) fn may_move(&self, block: Block) -> bool {
        self.backing.may_move(Move::Resize { blocks: self.with_arena(block.zone.arena, |arena| arena.sparse_spans()) })
    }

    /// Moves the pages of `part` to the address `target`. Returns those that it could, from the start, and the part of the
    /// target that a failure has cost.
    ///
    /// # Safety
    /// Rule 1 (one owner): both lie in blocks of the caller's, and the target holds nothing yet.
    pub(in crate::heap) unsafe fn move_pages(&self, part: Span, target: usize) -> (Span, Option<Span>) {
        // SAFETY: the caller's promise.
        let (moved, lost) = unsafe { self.backing.move_pages(part, target) };
        let moved = Span::at(part.start, moved);
        // A chunk that was moved from in part has a hole now.
        moved.around(moved.inner(CHUNK)).into_iter().for_each(|edge| _ = self.backing.forbid_huge_pages(edge));
        (moved, lost)
    }

    /// Frees a block whose pages in `gone` were moved away, or with `is_lost` were lost. Returns the idle bytes of its arena.
    ///
    /// # Safety
    /// Rule 1 (one owner): the block is the caller's, which gives it up. It has no probe.
    pub(in crate::heap) unsafe fn free_around(&self, block: Block, gone: Span, is_lost: bool) -> usize {
        let idle = self.with_arena(block.zone.arena, |arena| {
            let fate = if is_lost { Fate::Lost } else { Fate::Released };
            block.range.inspect(|&range| arena.meter.note_freed(range, block.span.len(), true));
            arena.zone(block.zone.kind).finish_around(block.leave(), gone, fate);
            arena.idle()
        });
        self.after_free(block.zone.arena, block.span.len() - gone.len(), idle)
    }

    /// Takes back a slab that was last used `age` ticks ago. Returns the idle bytes of its arena.
    ///
    /// # Safety
    /// Rule 1 (one owner): the slab has left its owner and the page map, and none of its blocks is out.
    pub(in crate::heap) unsafe fn free_slab(&self, range: Option<SizeRange>, span: Span, holes: u64, age: u8) -> usize {
        let Some(id) = ZoneId::at(span.start) else { return 0 };
        if holes != 0 {
            self.add_records(id);
        }
        let put_back = |arena: &mut Arena| {
            arena.note_freed(range, span.len(), id.kind, span);
            let (zone, mut lease) = (arena.zone(id.kind), Lease::resume(id.kind, span, Role::Pages));
            // Its runs of holes may need more records than there are. They then count as resident.
            for run in granule_runs(span.start, if zone.has_records() { holes } else { 0 }) {
                let below = Span { end: run.start, ..lease.span() };
                zone.give_back(&mut lease, below, Fate::Idle(age));
                zone.give_back(&mut lease, run, Fate::Released);
            }
            zone.finish(lease, Fate::Idle(age));
            arena.idle()
        };
        // SAFETY: the caller's promise.
        let idle = unsafe { self.end_probes((id.arena, range), (span, true), put_back) };
        self.after_free(id.arena, span.len(), idle)
    }

    /// Releases the granules of a slab that `mask` names, and returns whether all went.
    ///
    /// # Safety
    /// Rule 1 (one owner): no block that is out touches them, and the slab gives out none meanwhile.
    pub(in crate::heap) unsafe fn make_holes(&self, range: Option<SizeRange>, slab: Span, mask: u64) -> bool {
        let Some(ZoneId { arena: index, kind }) = ZoneId::at(slab.start) else { return false };
        // The helper may be about to bring those pages in.
        let is_free = |arena: &mut Arena| kind != ZoneKind::Dense || arena.ahead.overlap(slab).is_empty();
        // SAFETY: nothing is claimed to be ours. A hole would erase a probe's markers, so its probes end.
        let is_free = unsafe { self.end_probes((index, range), (slab, false), is_free) };
        // SAFETY: the caller's promise.
        let release = |run| unsafe { self.backing.clear(run, |chunk| self.split_later(index, chunk)) };
        is_free && granule_runs(slab.start, mask).all(release)
    }

    /// Follows a free of `len` bytes, after which its arena has `idle` bytes.
    #[inline]
    fn after_free(&self, index: u8, len: usize, idle: usize) -> usize {
        if idle > HELPER_FROM && self.upkeep.reclaimer() == Reclaimer::Nobody {
            self.limit_idle_pages(index, len);
        }
        idle
    }
}
