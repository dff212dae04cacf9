//! One owner's slabs, of all classes. Everything here runs under that owner's lock, and makes no system call.

mod holes;
mod inbox;
#[cfg(any(test, fuzzing))]
mod scan;

pub(super) use holes::NewHoles;
pub(super) use inbox::have_one_owner;

use crate::heap::map::MAP;
use crate::heap::misuse::bad_free;
use crate::heap::pages::{ZoneId, ZoneKind};
use crate::heap::policy::SizeRange;
use crate::heap::policy::small::{ADOPT_ONE_IN, MAX_SPARE_SLABS, ZEROED_ON_PAGES_ABOVE, lends_from};
use crate::heap::store::SlabSpan;
use crate::metrics::ClassStats;
use crate::os::{Mapping, Span};
use crate::space::classes::{self, CLASS_ROWS, CLASSES, Class};
use crate::space::{BadFree, GRANULE, Id, Linked, List, Records, Slab};
use crate::sync::{AtomicUsize, Relaxed};
use inbox::Inbox;

const BY_STATE: usize = 0;
const TOUCHED: usize = 1;

/// The slabs of one class.
#[derive(Clone, Copy)]
struct Row {
    /// Those that blocks may be taken from. The fullest tend to be in front.
    partial: List<BY_STATE>,
    spare: List<BY_STATE>,
    slabs: u32,
    /// How many it may keep spare, and how many it has given back that it may yet have to fetch again.
    room: u32,
    returned: u32,
    /// Blocks that are out of their slabs, and the least that those have been since [`Slabs::take_low_water_gap`].
    out: usize,
    least_out: usize,
    /// Those of them that wait in the inbox. They count as spare.
    in_inbox: usize,
    /// The bytes of holes, and the resident bytes of spare slabs.
    holes: usize,
    spare_bytes: usize,
}

/// In bytes.
#[derive(Clone, Copy, Default)]
pub(in crate::heap) struct Totals {
    pub(in crate::heap) out: usize,
    pub(in crate::heap) stranded: usize,
    pub(in crate::heap) spare: usize,
    pub(in crate::heap) holes: usize,
}

impl Row {
    #[inline]
    fn totals(&self, class: &Class) -> Totals {
        let (in_inbox, holes) = (self.in_inbox * class.size, self.holes);
        let (out, spare) = (self.out * class.size - in_inbox, self.spare_bytes + in_inbox);
        Totals { out, stranded: self.slabs as usize * class.slab_bytes - out - spare - holes, spare, holes }
    }
}

pub(super) fn bytes_of(granules: u64) -> usize {
    granules.count_ones() as usize * GRANULE
}

#[repr(C)]
pub(super) struct Slabs {
    totals: Totals,
    /// A bit for each class in which other threads should take blocks here, before they make a slab.
    lendable: u128,
    has_thread: bool,
    generation: u32,
    /// Slabs with no block out, on their way back to their arenas.
    emptied: List<BY_STATE>,
    /// Slabs that may have vacant pages that are still resident.
    touched: List<TOUCHED>,
    records: Records<Slab>,
    rows: [Row; CLASS_ROWS],
    inbox: Inbox,
}

impl Slabs {
    /// The part of it that most owners never touch.
    pub(super) const UNTOUCHED_BYTES: usize = size_of::<Inbox>();

    pub(super) const fn new() -> Self {
        // SAFETY: it is all integers and flags, and empty lists and tables are zeros.
        unsafe { core::mem::zeroed() }
    }

    pub(super) fn totals(&self) -> Totals {
        self.totals
    }

    pub(super) fn lendable(&self) -> u128 {
        self.lendable
    }

    pub(super) fn footprint(&self) -> usize {
        self.records.footprint()
    }

    pub(super) fn touched(&self) -> usize {
        self.touched.len()
    }

    pub(super) fn has_emptied(&self) -> bool {
        self.emptied.len() > 0
    }

    /// Runs `work`, which changes one row. This is the only place where the totals change.
    #[inline]
    fn change<T>(&mut self, class: &Class, work: impl FnOnce(&mut Self) -> T) -> T {
        let old = self.rows[class.index].totals(class);
        let result = work(self);
        let (row, sum) = (&mut self.rows[class.index], self.totals);
        let new = row.totals(class);
        row.least_out = row.least_out.min(row.out);
        self.totals = Totals {
            out: sum.out + new.out - old.out,
            stranded: sum.stranded + new.stranded - old.stranded,
            spare: sum.spare + new.spare - old.spare,
            holes: sum.holes + new.holes - old.holes,
        };
        let is_lendable = row.partial.len() > 0 && new.stranded > lends_from(class, self.has_thread);
        self.lendable = self.lendable & !(1 << class.index) | u128::from(is_lendable) << class.index;
        result
    }

    /// Notes whether a thread has it to itself, and returns whether one had. Without one, it keeps no slab spare.
    pub(super) fn set_has_thread(&mut self, has_thread: bool) -> bool {
        let had_thread = core::mem::replace(&mut self.has_thread, has_thread);
        if had_thread != has_thread {
            self.retire_spare();
        }
        had_thread
    }

    /// Sends every spare slab on its way.
    pub(super) fn retire_spare(&mut self) {
        for class in classes::all() {
            self.change(class, |this| {
                while let Some(id) = this.rows[class.index].spare.front() {
                    this.retire(class, id);
                }
                (this.rows[class.index].room, this.rows[class.index].returned) = (0, 0);
            });
        }
    }

    /// In a forked child: takes no more blocks from the slabs so far.
    pub(super) fn begin_generation(&mut self) {
        self.generation += 1;
        self.rows.iter_mut().for_each(|row| row.partial = List::EMPTY);
        self.retire_spare();
    }

    /// Adds its slabs to a class's row, with all blocks that are out as live.
    pub(super) fn add_to(&self, class: &Class, stats: &mut ClassStats) {
        let Totals { out, stranded, spare, .. } = self.rows[class.index].totals(class);
        stats.slabs += self.rows[class.index].slabs as usize;
        (stats.live, stats.cached, stats.stranded) =
            (stats.live + out, stats.cached + spare, stats.stranded + stranded);
    }

    /// How many bytes below their present value the blocks that are out have been since the last call.
    pub(super) fn take_low_water_gap(&mut self) -> usize {
        let rows = self.rows.iter_mut().zip(&CLASSES);
        rows.map(|(row, class)| (row.out - core::mem::replace(&mut row.least_out, row.out)) * class.size).sum()
    }

    /// Fills `slots` with blocks, from the last one down, and returns how many.
    #[inline]
    pub(super) fn take(&mut self, class: &Class, slots: &[AtomicUsize], now: u32) -> usize {
        self.change(class, |this| {
            if this.rows[class.index].in_inbox > 0 {
                return this.take_from_inbox(class, slots);
            }
            let mut left = slots.len();
            while left > 0 {
                let row = &this.rows[class.index];
                let Some(id) = row.partial.front().or(row.spare.front().filter(|_| left == slots.len())) else { break };
                this.unlist(class, id);
                // A write to a sealed slab would take anonymous memory.
                if MAP.is_sealed(this.records[id].start) {
                    this.records[id].generation = this.generation.wrapping_sub(1);
                } else {
                    left -= this.take_from(class, id, &slots[..left], now);
                }
                this.relist(class, id, true);
                if left < slots.len() && this.records[id].free_blocks > 0 {
                    break;
                }
            }
            slots.len() - left
        })
    }

    #[inline(never)]
    fn take_from(&mut self, class: &Class, id: Id, slots: &[AtomicUsize], now: u32) -> usize {
        let (slab, row) = (&mut self.records[id], &mut self.rows[class.index]);
        let (holes, mut next) = (slab.holes, slots.iter().rev());
        // `calloc` would clear such a block if it found it in a bin, and its faults cost far more than another refill.
        let count = if holes != 0 && class.size > ZEROED_ON_PAGES_ABOVE { 1 } else { slots.len() };
        let taken = slab.take(class, count, |block| _ = next.next().map(|slot| slot.store(block, Relaxed)));
        (row.out, row.holes, slab.used_at) = (row.out + taken, row.holes - bytes_of(holes ^ slab.holes), now);
        taken
    }

    /// The length of the mapping that it needs before it can add a slab, if any.
    pub(super) fn wanted_records(&mut self) -> Option<usize> {
        (self.records.room() == 0).then(|| self.records.table().next_segment_bytes())
    }

    /// Hands the mapping back if another thread was first.
    pub(super) fn add_records(&mut self, segment: Mapping) -> Option<Mapping> {
        self.records.table().add_segment(segment)
    }

    /// Makes a slab of `span`, and takes from it as [`Self::take`] does. `owner` is its own number.
    pub(super) fn add(
        &mut self,
        (class, owner): (&Class, u16),
        SlabSpan { span, holes, range }: SlabSpan,
        slots: &[AtomicUsize],
        now: u32,
    ) -> usize {
        self.change(class, |this| {
            let mut slab = Slab::new(class, span.start, this.generation);
            (slab.holes, slab.range) = (holes, SizeRange::pack(range));
            let (id, row) = (this.records.insert(slab), &mut this.rows[class.index]);
            (row.slabs, row.holes) = (row.slabs + 1, row.holes + bytes_of(holes));
            if row.returned > 0 {
                (row.returned, row.room) = (row.returned - 1, (row.room + 1).min(MAX_SPARE_SLABS));
            }
            MAP.set_slab(span, class.index as u8, owner, id);
            this.touched.push_back(&mut this.records, id);
            let taken = this.take_from(class, id, slots, now);
            this.relist(class, id, true);
            taken
        })
    }

    /// Takes back those of `blocks` that are `owner`'s, which were last used at `tick`. Moves the others to the front, and
    /// returns how many they are.
    #[inline]
    pub(super) fn put(&mut self, (class, owner): (&Class, u16), blocks: &mut [usize], tick: u32) -> usize {
        self.change(class, |this| {
            let (mut next, mut others) = (0, 0);
            while let Some(&block) = blocks.get(next) {
                // The slab may have gone, if the block was freed twice.
                if MAP.class(block) as usize != class.index {
                    bad_free(BadFree::AlreadyFree, block);
                } else if MAP.slab_owner(block) == owner {
                    next += this.put_run(class, MAP.slab(block), &blocks[next..], tick);
                } else {
                    (blocks[others], others, next) = (block, others + 1, next + 1);
                }
            }
            others
        })
    }

    #[inline]
    fn put_run(&mut self, class: &Class, id: Id, blocks: &[usize], tick: u32) -> usize {
        let (slab, row) = (&mut self.records[id], &mut self.rows[class.index]);
        let was_partial = is_partial(slab, self.generation);
        let count = slab.put_run(class, blocks).unwrap_or_else(|(why, block)| bad_free(why, block));
        row.out -= count;
        if tick.wrapping_sub(slab.used_at).cast_signed() > 0 {
            slab.used_at = tick;
        }
        if slab.generation != self.generation {
            slab.frees = count as u16 + if slab.freed_in == self.generation { slab.frees } else { 0 };
            slab.freed_in = self.generation;
            if slab.frees as usize * ADOPT_ONE_IN >= class.blocks {
                slab.generation = self.generation;
            }
        }
        let is_unused = slab.is_unused(class);
        if !slab.link(TOUCHED).is_listed() {
            self.touched.push_back(&mut self.records, id);
        }
        if was_partial && is_unused {
            row.partial.remove(&mut self.records, id);
        }
        if !was_partial || is_unused {
            self.relist(class, id, true);
        }
        count
    }

    /// Takes a slab off its row's lists.
    #[inline]
    fn unlist(&mut self, class: &Class, id: Id) {
        let (slab, row) = (&mut self.records[id], &mut self.rows[class.index]);
        if core::mem::take(&mut slab.is_spare) {
            row.spare_bytes -= class.slab_bytes - bytes_of(slab.holes);
            row.spare.remove(&mut self.records, id);
        } else if is_partial(slab, self.generation) {
            row.partial.remove(&mut self.records, id);
        }
    }

    /// Puts a slab that is on no list where its state says.
    #[inline]
    fn relist(&mut self, class: &Class, id: Id, in_front: bool) {
        let (slab, row) = (&mut self.records[id], &mut self.rows[class.index]);
        let is_usable = is_partial(slab, self.generation);
        // The last slab stays until it is old, or a few blocks would make and return one at every turn.
        // More stay only on dense pages. Among others they would keep freed space from merging, and so from being released.
        let has_room = || {
            row.spare.len() < row.room as usize && ZoneId::at(slab.start).is_some_and(|id| id.kind == ZoneKind::Dense)
        };
        let is_wanted = row.spare.len() + row.partial.len() == 0 || (slab.is_unused(class) && has_room());
        match (slab.is_unused(class) && !slab.is_releasing, is_usable) {
            (false, false) => {}
            (false, true) if in_front => row.partial.push_front(&mut self.records, id),
            (false, true) => row.partial.push_back(&mut self.records, id),
            (true, true) if is_wanted && slab.link(TOUCHED).is_listed() => {
                (slab.is_spare, row.spare_bytes) = (true, row.spare_bytes + class.slab_bytes - bytes_of(slab.holes));
                row.spare.push_front(&mut self.records, id);
            }
            (true, _) => {
                row.returned = (row.returned + 1).min(MAX_SPARE_SLABS);
                self.send_off(id);
            }
        }
    }

    fn retire(&mut self, class: &Class, spare: Id) {
        self.unlist(class, spare);
        self.send_off(spare);
    }

    fn send_off(&mut self, id: Id) {
        if self.records[id].link(TOUCHED).is_listed() {
            self.touched.remove(&mut self.records, id);
        }
        self.emptied.push_back(&mut self.records, id);
    }

    /// Takes an emptied slab out of its row and the page map. Returns its class, its span and the tick of its last use.
    pub(super) fn pop_emptied(&mut self) -> Option<(&'static Class, SlabSpan, u32)> {
        let id = self.emptied.front()?;
        self.emptied.remove(&mut self.records, id);
        let Slab { class, start, holes, range, used_at, .. } = self.records[id];
        let class = &CLASSES[class as usize];
        self.change(class, |this| {
            let row = &mut this.rows[class.index];
            (row.slabs, row.holes) = (row.slabs - 1, row.holes - bytes_of(holes));
        });
        self.records.remove(id);
        let span = Span::at(start, class.slab_bytes);
        MAP.set_slab(span, 0, 0, 0);
        Some((class, SlabSpan { span, holes, range: SizeRange::unpack(range) }, used_at))
    }
}

#[inline]
fn is_partial(slab: &Slab, generation: u32) -> bool {
    slab.free_blocks > 0 && !slab.is_releasing && slab.generation == generation
}
