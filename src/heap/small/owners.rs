//! The sets of slabs that small blocks come from.
//!
//! A thread that allocates a class often has its own, whose lock and cache lines no other thread touches unless it frees one
//! of its blocks. The other threads share a few. A block always goes back to the slab that it came from, in a batch.

use super::slabs::{NewHoles, Slabs, Totals, bytes_of, have_one_owner};
use crate::heap::map::MAP;
use crate::heap::pages::{Growth, Pages};
use crate::heap::policy::small::{MAX_OWNERS, SHARDS, SPARE_WORTH_TAKING};
use crate::heap::policy::{AGE, SizeRange};
use crate::heap::registry::{Registry, Zeroed};
use crate::heap::store::{SlabSpan, Store};
use crate::metrics::ClassStats;
use crate::os::{Mapping, Span};
use crate::space::classes::{self, CLASSES, Class};
use crate::sync::plain::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};
use crate::sync::{self, Lock, Relaxed, const_fn};
use crossbeam_utils::CachePadded;

/// How many slabs are looked at while a lock is held once.
pub(in crate::heap) const SLABS_PER_STEP: usize = 16;

/// An owner's bytes, for threads that would rather not lock.
struct Hints {
    out: AtomicUsize,
    stranded: AtomicUsize,
    spare: AtomicUsize,
    /// Those in which a purge may find pages.
    loose: AtomicUsize,
    records: AtomicUsize,
}

#[repr(C)]
struct Owner {
    hints: CachePadded<Hints>,
    /// These seldom change.
    lendable: [AtomicU64; 2],
    /// Whether it is a shard's or a thread's.
    is_taken: AtomicBool,
    slabs: CachePadded<Lock<Slabs>>,
}

impl Owner {
    const_fn! {
        fn new() -> Self {
            Self {
                slabs: CachePadded::new(Lock::new(Slabs::new())),
                // SAFETY: it is all integers.
                hints: CachePadded::new(unsafe { core::mem::zeroed() }),
                lendable: [const { AtomicU64::new(0) }; _],
                is_taken: AtomicBool::new(false),
            }
        }
    }

    fn loose(&self) -> usize {
        self.hints.loose.load(Relaxed)
    }
}

// SAFETY: it is all integers and flags that start as zero.
unsafe impl Zeroed for Owner {
    fn empty() -> Self {
        Self::new()
    }
}

pub(in crate::heap) struct Owners {
    /// For each shard, its owner, or 0 until it has one. The first shard has the first.
    shards: [AtomicU32; SHARDS],
    /// How many owners have enough spare slabs to be worth taking back.
    with_spare: AtomicU32,
    all: Registry<Owner, MAX_OWNERS>,
}

impl Owners {
    const_fn! {
        pub(super) fn new() -> Self {
            Self { shards: [const { AtomicU32::new(0) }; _], with_spare: AtomicU32::new(0), all: Registry::new(Owner::new()) }
        }
    }

    pub(in crate::heap) fn count(&self) -> u16 {
        self.all.count() as u16
    }

    /// Runs `work` under an owner's lock. Also returns by how much that changed the bytes of holes, which is entered here only.
    #[inline]
    fn visit<T>(&self, pages: &Pages, id: u16, work: impl FnOnce(&mut Slabs) -> T) -> (T, isize) {
        let owner = self.all.get(id.into());
        let mut slabs = owner.slabs.lock();
        let (old, old_lendable) = (slabs.totals(), slabs.lendable());
        let result = work(&mut slabs);
        let Totals { out, stranded, spare, holes } = slabs.totals();
        pages.admission().update(holes, old.holes);
        let loose = if slabs.touched() == 0 { 0 } else { stranded + spare };
        let hints = [
            (&owner.hints.out, out),
            (&owner.hints.stranded, stranded),
            (&owner.hints.spare, spare),
            (&owner.hints.loose, loose),
        ];
        hints.into_iter().for_each(|(hint, bytes)| hint.store(bytes, Relaxed));
        if slabs.lendable() != old_lendable {
            (0..2).for_each(|word| owner.lendable[word].store((slabs.lendable() >> (64 * word)) as u64, Relaxed));
        }
        if (spare >= SPARE_WORTH_TAKING) != (old.spare >= SPARE_WORTH_TAKING) {
            self.with_spare.fetch_add(if spare > old.spare { 1 } else { u32::MAX }, Relaxed);
        }
        (result, holes.cast_signed() - old.holes.cast_signed())
    }

    /// The same, after which the slabs that it has emptied go back to their arenas.
    #[inline]
    fn with_slabs<T>(&self, store: &Store, id: u16, work: impl FnOnce(&mut Slabs) -> T) -> (T, isize) {
        let ((result, has_emptied), holes) = self.visit(store.pages(), id, |slabs| (work(slabs), slabs.has_emptied()));
        if has_emptied {
            self.free_emptied(store, id);
        }
        (result, holes)
    }

    #[inline(never)]
    fn free_emptied(&self, store: &Store, id: u16) {
        let pop = |slabs: &mut Slabs| Some((slabs.pop_emptied()?, slabs.has_emptied()));
        while let Some(((class, slab, used_at), has_more)) = self.visit(store.pages(), id, pop).0 {
            let age = store.pages().upkeep().now().wrapping_sub(used_at).cast_signed().clamp(0, AGE.into()) as u8;
            // SAFETY: the slab was emptied, and has just left its owner.
            unsafe { store.free_slab(class, slab, age) };
            if !has_more {
                return;
            }
        }
    }

    /// One that no shard or thread has, with whatever slabs its last thread has left.
    #[cold]
    fn claim(&self) -> Option<u16> {
        let is_ours = |owner: &Owner| !owner.is_taken.load(Relaxed) && !owner.is_taken.swap(true, Relaxed);
        let unused = (1..self.all.count()).find(|&id| is_ours(self.all.get(id)));
        unused.or_else(|| self.all.add(|owner| owner.is_taken.store(true, Relaxed))).map(|id| id as u16)
    }

    #[inline]
    pub(super) fn of_shard(&self, shard: usize) -> u16 {
        let known = self.shards[shard].load(Relaxed) as u16;
        if known != 0 || shard == 0 {
            return known;
        }
        let Some(id) = self.claim() else { return 0 };
        self.shards[shard].compare_exchange(0, id.into(), Relaxed, Relaxed).map_or_else(
            |first| {
                self.all.get(id.into()).is_taken.store(false, Relaxed);
                first as u16
            },
            |_| id,
        )
    }

    pub(super) fn claim_for_thread(&self, store: &Store) -> Option<u16> {
        self.claim().inspect(|&id| _ = self.with_slabs(store, id, |slabs| slabs.set_has_thread(true)))
    }

    /// Lets another thread claim it, if it was a thread's.
    pub(super) fn leave(&self, store: &Store, id: u16) {
        if self.with_slabs(store, id, |slabs| slabs.set_has_thread(false)).0 {
            self.empty_inbox(store, id);
            self.all.get(id.into()).is_taken.store(false, Relaxed);
        }
    }

    /// Those that have many free blocks of a class.
    pub(super) fn lenders(&self, class: &Class) -> impl Iterator<Item = u16> {
        let (word, bit) = (class.index / 64, 1 << (class.index % 64));
        (0..self.count()).filter(move |&id| self.all.get(id.into()).lendable[word].load(Relaxed) & bit != 0)
    }

    /// Fills `slots` with blocks, from the last one down, and returns how many. Filling holes is growth.
    #[inline]
    pub(super) fn take(
        &self,
        store: &Store,
        (class, id): (&Class, u16),
        slots: &[sync::AtomicUsize],
    ) -> (usize, Growth) {
        let now = store.pages().upkeep().now();
        let (count, holes) = self.with_slabs(store, id, |slabs| slabs.take(class, slots, now));
        (count, Growth::of(holes.unsigned_abs()))
    }

    /// The same from a new slab. Without memory for its record, the slab is freed.
    pub(super) fn add_slab(
        &self,
        store: &Store,
        (class, id): (&Class, u16),
        (slab, mut growth): (SlabSpan, Growth),
        slots: &[sync::AtomicUsize],
    ) -> (usize, Growth) {
        let (pages, owner) = (store.pages(), self.all.get(id.into()));
        let add = |slabs: &mut Slabs| {
            slabs.wanted_records().map_or(Ok(()), Err)?;
            let count = slabs.add((class, id), slab, slots, pages.upkeep().now());
            owner.hints.records.store(slabs.footprint(), Relaxed);
            Ok(count)
        };
        loop {
            let (added, holes_left) = self.visit(pages, id, add);
            match added.map_err(Mapping::new) {
                Ok(count) => {
                    growth.bytes += bytes_of(slab.holes) - holes_left.unsigned_abs();
                    return (count, growth);
                }
                Err(Some(segment)) => drop(self.visit(pages, id, |slabs| slabs.add_records(segment))),
                Err(None) => {
                    // SAFETY: the slab was never listed.
                    unsafe { store.free_slab(class, SlabSpan { holes: 0, ..slab }, 0) };
                    return (0, Growth::NONE);
                }
            }
        }
    }

    /// Takes back those of `blocks` that are one owner's, which were last used at `tick`. Returns the others.
    #[inline(never)]
    pub(super) fn put_own<'a>(
        &self,
        store: &Store,
        owner: (&Class, u16),
        blocks: &'a mut [usize],
        tick: u32,
    ) -> &'a mut [usize] {
        let (others, _) = self.with_slabs(store, owner.1, |slabs| slabs.put(owner, blocks, tick));
        &mut blocks[..others]
    }

    /// Takes back all of them, with one visit to each of their owners.
    #[inline]
    pub(super) fn put(&self, store: &Store, class: &Class, mut blocks: &mut [usize], tick: u32) {
        while let Some(&first) = blocks.first() {
            blocks = self.put_own(store, (class, MAP.slab_owner(first)), blocks, tick);
        }
    }

    /// The same for a full bin's batch, which waits in its owner's inbox if it has just one.
    #[inline]
    pub(super) fn send(&self, store: &Store, class: &Class, blocks: &mut [usize], tick: u32) {
        let Some(id) = blocks.first().map(|&first| MAP.slab_owner(first)) else { return };
        let receive = |slabs: &mut Slabs| slabs.receive(class, blocks);
        if !(have_one_owner((class, id), blocks) && self.visit(store.pages(), id, receive).0) {
            self.put(store, class, blocks, tick);
        }
    }

    pub(in crate::heap) fn empty_inbox(&self, store: &Store, id: u16) {
        if self.all.get(id.into()).hints.spare.load(Relaxed) > 0 {
            self.with_slabs(store, id, |slabs| slabs.empty_inbox(store.pages().upkeep().now()));
        }
    }

    #[inline]
    pub(in crate::heap) fn has_much_spare(&self) -> bool {
        self.with_spare.load(Relaxed) != 0
    }

    /// Gives the spare slabs of the owner that has the most back to their arenas.
    #[cold]
    pub(in crate::heap) fn take_back_spare(&self, store: &Store) {
        let id = (0..self.count()).max_by_key(|&id| self.all.get(id.into()).hints.spare.load(Relaxed));
        id.inspect(|&id| self.empty_inbox(store, id))
            .inspect(|&id| _ = self.with_slabs(store, id, Slabs::retire_spare));
    }

    /// How many of an owner's slabs may have pages to release.
    pub(in crate::heap) fn touched_slabs(&self, id: u16) -> usize {
        let owner = self.all.get(id.into());
        if owner.loose() == 0 { 0 } else { owner.slabs.lock().touched() }
    }

    /// Releases the vacant pages of an owner's next few slabs, up to `count`, that have been unused for `age` ticks. Returns their bytes.
    #[inline(never)]
    pub(in crate::heap) fn release_holes(
        &self,
        store: &Store,
        id: u16,
        count: usize,
        age: u8,
        is_thorough: bool,
    ) -> usize {
        let (mut chosen, pages) = ([NewHoles::default(); SLABS_PER_STEP], store.pages());
        let (found, _) = self.with_slabs(store, id, |slabs| {
            let next = |_| slabs.begin_release(pages.upkeep().now(), age, is_thorough);
            let found = (0..count.min(SLABS_PER_STEP)).filter_map(next);
            chosen.iter_mut().zip(found).map(|(slot, holes)| *slot = holes).count()
        });
        if found == 0 {
            return 0;
        }
        for holes in &mut chosen[..found] {
            let class = &CLASSES[holes.class as usize];
            // SAFETY: no block that is out touches these pages, and the slab is set aside.
            if !unsafe {
                pages.make_holes(
                    SizeRange::unpack(holes.range),
                    Span::at(holes.start, class.slab_bytes),
                    holes.granules,
                )
            } {
                holes.granules = 0;
            }
        }
        let finish = |slabs: &mut Slabs| chosen[..found].iter().for_each(|&holes| slabs.finish_release(holes));
        self.with_slabs(store, id, finish).1.unsigned_abs()
    }

    /// The owner in which a purge is likeliest to find pages, if all together have more than `slack` bytes free.
    pub(in crate::heap) fn loosest(&self, slack: usize) -> Option<u16> {
        (self.all.iter().map(Owner::loose).sum::<usize>() > slack).then_some(())?;
        (0..self.count()).max_by_key(|&id| self.all.get(id.into()).loose())
    }

    /// The totals, without the holes, and the bytes of the records. It takes no lock.
    pub(in crate::heap) fn totals(&self) -> (Totals, usize) {
        let sum =
            |hint: fn(&Hints) -> &AtomicUsize| self.all.iter().map(|owner| hint(&owner.hints).load(Relaxed)).sum();
        let totals =
            Totals { out: sum(|of| &of.out), stranded: sum(|of| &of.stranded), spare: sum(|of| &of.spare), holes: 0 };
        (totals, sum(|of| &of.records) + (self.all.count() - 1) * (size_of::<Owner>() - Slabs::UNTOUCHED_BYTES))
    }

    /// Fills a row for each class, with all blocks that are out as live.
    pub(in crate::heap) fn fill_rows(&self, rows: &mut [ClassStats]) {
        rows.iter_mut()
            .zip(classes::all())
            .for_each(|(row, class)| *row = ClassStats { size: class.size, ..ClassStats::default() });
        for slabs in self.all.iter().map(|owner| owner.slabs.lock()) {
            rows.iter_mut().zip(classes::all()).for_each(|(row, class)| slabs.add_to(class, row));
        }
    }

    /// How many bytes below their present value the blocks that are out have been since the last call.
    pub(in crate::heap) fn take_low_water_gap(&self) -> usize {
        self.all.iter().map(|owner| owner.slabs.lock().take_low_water_gap()).sum()
    }

    pub(in crate::heap) fn freeze(&self) {
        self.all.freeze(|owner| &*owner.slabs);
    }

    /// # Safety
    /// This thread has frozen them, and is in none of their calls.
    pub(in crate::heap) unsafe fn thaw(&self) {
        // SAFETY: the caller's promise.
        unsafe { self.all.thaw(|owner| &*owner.slabs) };
    }

    /// In a forked child: starts on new slabs. No thread has its own.
    pub(super) fn restart(&self, store: &Store) {
        for id in 0..self.count() {
            self.with_slabs(store, id, Slabs::begin_generation);
            self.leave(store, id);
        }
    }

    #[cfg(all(test, not(loom)))]
    pub(super) fn lock_address(&self, id: u16) -> usize {
        core::ptr::from_ref(&*self.all.get(id.into()).slabs).addr()
    }

    /// Checks them against `out`, the blocks that are live or in a bin. Returns the slabs and their holes.
    #[cfg(any(test, fuzzing))]
    pub(in crate::heap) fn scan(&self, out: &[usize]) -> (Vec<Span>, Vec<Span>) {
        let scan = |id: u16| self.all.get(id.into()).slabs.lock().scan(id, out);
        let (slabs, holes): (Vec<_>, Vec<_>) = (0..self.count()).map(scan).unzip();
        (slabs.concat(), holes.concat())
    }
}
