//! Blocks above the size classes, each cut to size from an arena.

mod cache;
mod contents;
mod resize;
mod spilled;

pub(super) use cache::{LargeCache, LargeSlots, SharedStacks};

use super::arena::{Arena, Purpose, ReleaseBatch, Request, ZoneId, ZoneKind};
use super::map::{MAP, MAX_LARGE};
use super::policy::{Expect, GLIBC_UNMAPS_ABOVE, RESET_FROM, SizeRange, WORTH_RELEASING};
use super::spill::Home;
use super::{Heap, OwnCache, bad_free};
use crate::os::backing::CHUNK;
use crate::os::{Span, memory};
use crate::settings;
use crate::space::{BadFree, GRANULE, Shape, State};
use crate::sync::Relaxed;
use cache::CachedSize;

/// `None` for a request that can never be met.
pub(super) fn shape(size: usize, align: usize) -> Option<Shape> {
    // Where every free releases, a chunk that two blocks share is never empty, and so never gets a huge page.
    let align = if settings::idle_ms() == 0 && size >= CHUNK { align.max(CHUNK) } else { align };
    (size <= MAX_LARGE && align <= MAX_LARGE).then(|| Shape::new(size.max(1).next_multiple_of(GRANULE), align))
}

/// A request for a new block, to be predicted from others of its size.
fn request(shape: Shape, size: usize, purpose: Purpose) -> Request {
    // The space between such blocks is mostly unusable, and a huge page would make it resident.
    let range = SizeRange::of(shape.len, purpose == Purpose::Zeroed).filter(|_| shape.align <= shape.len);
    Request { size, range, ..Request::new(shape, purpose, Expect::Partial) }
}

/// A large block, with what the page map holds about it.
#[derive(Clone, Copy)]
struct Large {
    /// Its usable bytes.
    block: Span,
    zone: ZoneId,
    /// The count of forks when it was made.
    forks: u8,
    /// The range that it counts towards in its arena's predictions.
    range: Option<SizeRange>,
}

impl Large {
    #[inline]
    fn of(block: Span) -> Self {
        let zone = ZoneId::at(block.start).unwrap_or_else(|| bad_free(BadFree::AlreadyFree, block.start));
        let [forks, range] = MAP.notes(zone.kind.padded(block).end);
        Self { block, zone, forks, range: SizeRange::unpack(range) }
    }

    /// The span that it occupies.
    #[inline]
    fn padded(&self) -> Span {
        self.zone.kind.padded(self.block)
    }

    #[inline]
    fn register(&self) {
        MAP.set_large(self.block, self.padded().end, [self.forks, SizeRange::pack(self.range)]);
    }

    /// Under its arena's lock, so that of two racing frees one is caught.
    #[inline]
    fn unregister(&self) {
        if MAP.large(self.block.start) != Some(self.block) {
            bad_free(BadFree::AlreadyFree, self.block.start);
        }
        MAP.clear_large(self.block.start);
    }
}

impl Heap {
    /// For a request that [`OwnCache::pop_large`] has turned down.
    #[inline(never)]
    pub(super) fn alloc_large(
        &self,
        cache: Option<OwnCache>,
        size: usize,
        align: usize,
        zeroed: bool,
    ) -> Option<usize> {
        let exact = shape(size, align)?;
        let cached = cache.filter(|_| !zeroed).and_then(|cache| {
            self.note_large_alloc(cache);
            Some((cache, cache.cached_size(size, align)?))
        });
        if let block @ Some(_) = cached.and_then(|(cache, size)| self.refill_large(cache, size)) {
            return block;
        }
        let home = self.choose_home(exact.len, exact.len, exact.len);
        let spilled = if let Home::File = home { self.alloc_spilled(exact, zeroed) } else { None };
        spilled.or_else(|| self.alloc_in_ram(cache, cached, exact, size, zeroed))
    }

    /// `cached` is the size that the thread's cache would round it to.
    #[inline(always)]
    fn alloc_in_ram(
        &self,
        cache: Option<OwnCache>,
        cached: Option<(OwnCache, CachedSize)>,
        exact: Shape,
        size: usize,
        zeroed: bool,
    ) -> Option<usize> {
        let purpose = if zeroed { Purpose::Zeroed } else { Purpose::Block };
        self.with_room(cache, |is_first_try| {
            let cached = cached.filter(|_| is_first_try);
            let request =
                request(Shape { len: cached.map_or(exact.len, |(_, size)| size.len()), ..exact }, size, purpose);
            let placed = self.place(cache, &request)?;
            let block = Span::at(placed.span.start, request.shape.len);
            Large { block, zone: placed.zone, forks: self.forks.load(Relaxed), range: request.range }.register();
            self.finish_growth(&placed.growth);
            for used in placed.pieces.spans(State::Idle).filter(|_| zeroed) {
                // SAFETY: rule 1 (one owner). The block is ours until we return it.
                unsafe { self.clear(used.overlap(block), block.len(), &placed) };
            }
            if placed.is_probe {
                // SAFETY: as above.
                unsafe { self.start_probe(&placed, &request) };
            }
            cached.inspect(|&(cache, size)| cache.note_miss(size, placed.zone.kind));
            Some(block.start)
        })
    }

    /// Undoes what the program may have done to the pages of `part`, which a block of `block_len` bytes gives up.
    #[inline]
    fn reset(&self, cache: Option<OwnCache>, part: Span, block_len: usize) {
        let is_unseen =
            || block_len >= RESET_FROM && !self.sees_changes.load(Relaxed) && !cache.is_some_and(OwnCache::is_hurried);
        // A program may also change its pages by bare system calls, and rely on glibc's unmapping them.
        if MAP.take_changed(part) || block_len > GLIBC_UNMAPS_ABOVE || is_unseen() {
            self.make_ordinary(part);
        }
    }

    #[cold]
    fn make_ordinary(&self, part: Span) {
        let pages = part.inner(memory::page_size());
        if !pages.is_empty() {
            memory::make_ordinary(pages);
            self.backing.restore_advice(pages);
        }
    }

    /// # Safety
    /// `block` is a large block of this heap that the caller gives up.
    #[inline]
    pub(super) unsafe fn free_large(&self, cache: Option<OwnCache>, block: Span) {
        self.reset(cache, block, block.len());
        // SAFETY: the caller's promise.
        unsafe {
            if !cache.is_some_and(|cache| self.push_large(cache, block)) {
                self.free_to_arena(block);
            }
        }
    }

    /// # Safety
    /// `block` is a large block of this heap that the caller gives up.
    #[inline(never)]
    unsafe fn free_to_arena(&self, block: Span) {
        self.note_freed_size(block.len(), block.len());
        // SAFETY: the caller's promise.
        unsafe {
            if MAP.is_spilled(block.start) {
                self.cut_back_spilled(block, 0)
            } else {
                self.cut_back(Large::of(block), 0)
            }
        }
    }

    /// Shortens a block to `len` bytes, or with 0 frees it. Its prediction ends here.
    ///
    /// # Safety
    /// The caller owns the block, and gives up the rest of it.
    #[inline]
    unsafe fn cut_back(&self, large: Large, len: usize) {
        let kept = Large { block: Span::at(large.block.start, len), range: None, ..large };
        let (zone, part) =
            (large.zone, Span { start: if len == 0 { kept.block.start } else { kept.padded().end }, ..large.padded() });
        // Pages that a fork shared are copied at the next write, which costs more than new ones.
        let keeps_nothing = settings::idle_ms() == 0;
        let is_unwanted = part.len() >= WORTH_RELEASING && (keeps_nothing || large.forks != self.forks.load(Relaxed));
        let put_back = |arena: &mut Arena| {
            large.unregister();
            if len > 0 {
                kept.register();
            }
            arena.resize_large(large.block.len(), len);
            arena.zone(zone.kind).used -= part.len();
            let is_untouched =
                zone.kind == ZoneKind::Sparse && large.range.is_some_and(|range| arena.predictor.is_untouched(range));
            let is_released =
                is_unwanted || (is_untouched && !part.is_empty() && arena.zone(zone.kind).take_cleaning(part.len()));
            // A span that is to be released stays out until then.
            arena.zone(zone.kind).spans_out += usize::from(is_released);
            arena.zone(zone.kind).spans_out -= usize::from(len == 0);
            if !is_released {
                arena.put_idle(zone.kind, part, 0);
                arena.note_freed(zone.kind, large.range, part.len(), part.len());
            }
            (arena.idle(), is_released)
        };
        // SAFETY: the caller's promise.
        let (idle, is_released) = unsafe { self.end_prediction(zone.arena, large.range, large.block, put_back) };
        if is_released {
            self.release_batch(zone, false, &mut |arena, batch: &mut ReleaseBatch| {
                arena.zone(zone.kind).spans_out -= 1;
                arena.put_and_choose(zone.kind, part, keeps_nothing, batch);
            });
        }
        self.after_free(zone.arena, part.len(), idle);
    }
}
