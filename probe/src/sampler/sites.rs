//! The sampled blocks that are live, and their sum for each stack, which is copied to a board.
//!
//! Nothing under the lock here makes a system call, calls `malloc` or takes another lock, so `free` may wait for it
//! wherever it is called. A table that has to grow is mapped before the lock is taken, and the old one unmapped after.

use super::{budget, countdown, tracking};
use crate::board::{self, MAX_SITES, Row, Sampled, Slot};
use crate::cpython::{Author, Description, Frame, Python};
use core::hash::{BuildHasherDefault, Hash, Hasher};
use core::ptr::null_mut;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicPtr, AtomicU16, AtomicU64};
use millpond::__private::sampling::Resource;
use millpond::__private::system::keeping_errno;
use millpond::__private::watch::{self, Board};
use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard};

/// A process opens no board until its samples have weighed this much, so a tree of short commands pays little.
const LEAST_WEIGHT: u64 = 1 << 20;
/// Any sample counts for at least this much of that.
const LEAST_OF_ONE: u64 = LEAST_WEIGHT / 4;
const FILTER_LEN: usize = 1 << 14;
/// The end of the room for text is kept for the user's own frames.
const TEXT_END_FOR_LIBRARIES: usize = board::WORDS - (board::WORDS - board::TEXT) / 4;
const MAX_KNOWN_FRAMES: usize = 1 << 17;

type Map<K, V> = HashMap<K, V, BuildHasherDefault<WordHasher>>;

/// The keys are addresses and checksums, which nobody chooses to collide.
#[derive(Default)]
struct WordHasher(u64);

impl Hasher for WordHasher {
    fn write(&mut self, bytes: &[u8]) {
        self.0 =
            bytes.as_chunks().0.iter().fold(self.0, |sum, &word| watch::checksum(&[sum ^ u64::from_ne_bytes(word)]));
    }

    fn finish(&self) -> u64 {
        self.0
    }
}

pub(super) struct Sites {
    board: Board,
    /// For each hash of an address, how many live samples have it. Most frees see 0 here, and take no lock.
    filter: Vec<AtomicU16>,
    tables: Mutex<Tables>,
}

#[derive(Clone, Copy)]
struct Sample {
    block: Sampled,
    /// Among the board's live blocks, if there was room.
    place: Option<u32>,
    is_in_total: bool,
}

#[derive(Default)]
struct Tables {
    samples: Map<usize, Sample>,
    by_stack: Map<u64, u32>,
    /// `None` for a frame that has no text.
    frames: Map<Frame, Option<(u32, Author)>>,
    /// Its room is reserved. What is on the board is never read back.
    rows: Vec<Row>,
    /// Where the search for a row to reuse goes on.
    next_row: usize,
    /// How many rows have live bytes, and how many had at the peak.
    live_rows: usize,
    rows_at_peak: usize,
    total: u64,
    peak: u64,
    text_words: usize,
    /// How many places for live blocks have been used, and those that are free again. Their room is reserved.
    places: u32,
    free_places: Vec<u32>,
    freed_count: usize,
}

/// Null, or a value that is never freed.
static SITES: AtomicPtr<Sites> = AtomicPtr::new(null_mut());
/// Set by the one thread that opens the board. It stays set if the watcher refuses.
static IS_OPENING: AtomicBool = AtomicBool::new(false);
static EARLY_WEIGHT: AtomicU64 = AtomicU64::new(0);

fn current() -> Option<&'static Sites> {
    // SAFETY: it is null or never freed.
    unsafe { SITES.load(Acquire).as_ref() }
}

fn reserved<T>(len: usize) -> Option<Vec<T>> {
    let mut room = Vec::new();
    room.try_reserve_exact(len).ok().map(|()| room)
}

/// Whether a sample of this weight would be kept.
pub(super) fn is_wanted(weight: u64) -> bool {
    let weight = weight.max(LEAST_OF_ONE);
    current().is_some()
        || (!IS_OPENING.load(Relaxed) && EARLY_WEIGHT.fetch_add(weight, Relaxed) + weight > LEAST_WEIGHT)
}

/// The process's tables. `None` while another thread is making them.
pub(super) fn open() -> Option<&'static Sites> {
    current().or_else(|| {
        if IS_OPENING.swap(true, Relaxed) {
            return None;
        }
        let may_pass = |error: &i32| matches!(*error, libc::EAGAIN | libc::EMFILE | libc::ENOMEM);
        let board = watch::open(board::GREETING, board::WORDS);
        let board = board.inspect_err(|error| IS_OPENING.store(!may_pass(error), Relaxed)).ok()?;
        let (mut room, mut filter) = (reserved(1)?, reserved(FILTER_LEN)?);
        filter.resize_with(FILTER_LEN, AtomicU16::default);
        let tables = Mutex::new(Tables {
            rows: reserved(MAX_SITES)?,
            free_places: reserved(board::MAX_LIVE)?,
            ..Tables::default()
        });
        room.push(Sites { board, filter, tables });
        SITES.store(room.leak().as_mut_ptr(), Release);
        current()
    })
}

/// In a forked child. The parent's tables may be half written, and are left as they are.
pub(super) fn reset_in_child() {
    if let Some(words) = current().map(|sites| sites.board.words()) {
        SITES.store(null_mut(), Release);
        // SAFETY: only the tables that were just left refer to the board.
        unsafe { libc::munmap(words.as_ptr().cast_mut().cast(), size_of_val(words)) };
    }
    IS_OPENING.store(false, Relaxed);
    EARLY_WEIGHT.store(0, Relaxed);
    budget::scale_to(0);
}

/// Removes the sample of a block, if it has one.
#[inline]
pub fn forget(block: usize) {
    #[cold]
    fn look_up(sites: &Sites, block: usize) -> Option<()> {
        let freed_ns = if tracking::is_on() { tracking::now_ns() } else { 0 };
        let mut tables = sites.tables.lock().ok()?;
        let sample = tables.samples.remove(&block)?;
        sites.remove(&mut tables, sample, freed_ns);
        Some(())
    }
    if let Some(sites) = current().filter(|sites| sites.filter_of(block).load(Relaxed) > 0) {
        keeping_errno(|| look_up(sites, block));
    }
}

impl Sites {
    fn filter_of(&self, block: usize) -> &AtomicU16 {
        &self.filter[block.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (usize::BITS - FILTER_LEN.ilog2())]
    }

    fn store(&self, start: usize, values: impl IntoIterator<Item = u64>) {
        self.board.words()[start..].iter().zip(values).for_each(|(word, value)| word.store(value, Release));
    }

    /// Takes the lock, once `map` has room for one more entry.
    fn lock_with_room<K: Hash + Eq, V>(
        &self,
        map: fn(&mut Tables) -> &mut Map<K, V>,
    ) -> Option<MutexGuard<'_, Tables>> {
        loop {
            let mut tables = self.tables.lock().ok()?;
            let len = map(&mut tables).len();
            if len < map(&mut tables).capacity() {
                return Some(tables);
            }
            drop(tables);
            let mut other = Map::default();
            other.try_reserve((len + len / 2).max(100)).ok()?;
            let mut tables = self.tables.lock().ok()?;
            if map(&mut tables).len() < other.capacity() {
                core::mem::swap(map(&mut tables), &mut other);
                map(&mut tables).extend(other.drain());
            }
            drop(tables);
        }
    }

    /// Lets the command read the Python stacks itself.
    pub(super) fn publish_interpreter(&self, python: Python) {
        self.store(board::PYTHON, python.to_words());
        if python.main_thread != 0 {
            countdown::set_eager(false);
        }
    }

    /// The number of a Python frame's text on the board.
    pub(super) fn name_frame(&self, python: &Python, frame: Frame) -> Option<(u32, Author)> {
        if let Some(&known) = self.tables.lock().ok()?.frames.get(&frame) {
            return known;
        }
        let description = python.describe(frame);
        let mut tables = self.lock_with_room(|tables| &mut tables.frames)?;
        let name = description.and_then(|description| self.append_text(&mut tables, &description));
        if name.is_some() || tables.frames.len() < MAX_KNOWN_FRAMES {
            tables.frames.insert(frame, name);
        }
        name
    }

    fn append_text(&self, tables: &mut Tables, description: &Description) -> Option<(u32, Author)> {
        let (text, author) = (description.text().as_bytes(), description.author());
        let (start, len) = (board::TEXT + tables.text_words, 1 + text.len().div_ceil(8));
        (start + len <= if author == Author::User { board::WORDS } else { TEXT_END_FOR_LIBRARIES }).then_some(())?;
        let words = text.chunks(8).map(|bytes| bytes.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte)));
        self.store(start, [u64::from(description.line) << 32 | text.len() as u64].into_iter().chain(words));
        tables.text_words += len;
        Some((start as u32, author))
    }

    /// Replaces any sample with the same address.
    pub(super) fn add(&self, block: usize, size: usize, weight: u64, slot: &Slot) -> Option<()> {
        let (stack, born_ns) = (watch::checksum(slot.words()), tracking::now_ns());
        let mut tables = loop {
            drop(self.lock_with_room(|tables| &mut tables.by_stack)?);
            let tables = self.lock_with_room(|tables| &mut tables.samples)?;
            if tables.by_stack.len() < tables.by_stack.capacity() {
                break tables;
            }
        };
        let Some(site) = tables.by_stack.get(&stack).copied().or_else(|| self.define(&mut tables, stack, slot)) else {
            self.store(board::LOST, [1]);
            return None;
        };
        let is_in_total = matches!(slot.resource(), Resource::Private | Resource::Shared);
        let sampled = Sampled { address: block as u64, size: size as u64, site, weight, born_ns, freed_ns: 0 };
        let sample = Sample { block: sampled, place: self.show(&mut tables, sampled), is_in_total };
        if let Some(stale) = tables.samples.insert(block, sample) {
            self.remove(&mut tables, stale, 0);
        }
        self.count(&mut tables, sample, 1);
        budget::scale_to(tables.total);
        Some(())
    }

    /// Puts a live block on the board, and returns its place there.
    fn show(&self, tables: &mut Tables, block: Sampled) -> Option<u32> {
        let place =
            tables.free_places.pop().or(Some(tables.places).filter(|&next| (next as usize) < board::MAX_LIVE))?;
        tables.places = tables.places.max(place + 1);
        self.store(board::LIVE + board::SAMPLED_WORDS * place as usize, block.to_words());
        self.store(board::LIVE_COUNT, [tables.places.into()]);
        Some(place)
    }

    fn remove(&self, tables: &mut Tables, sample: Sample, freed_ns: u64) {
        self.count(tables, sample, -1);
        if let Some(place) = sample.place {
            self.store(board::LIVE + board::SAMPLED_WORDS * place as usize, Sampled::default().to_words());
            tables.free_places.push(place);
        }
        if tracking::was_at_peak(sample.block.born_ns) {
            let place = board::FREED + board::SAMPLED_WORDS * (tables.freed_count % board::MAX_FREED);
            self.store(place, Sampled { freed_ns, ..sample.block }.to_words());
            tables.freed_count += 1;
            self.store(board::FREED_COUNT, [tables.freed_count as u64]);
        }
    }

    /// Adds a sample to the sums, or with a `sign` of -1 takes it off.
    fn count(&self, tables: &mut Tables, Sample { block, is_in_total, .. }: Sample, sign: i16) {
        let Sampled { address, weight, site, .. } = block;
        let (filter, change) = (self.filter_of(address as usize), i64::from(sign) * weight as i64);
        filter.store(filter.load(Relaxed).wrapping_add_signed(sign), Relaxed);
        let row = &mut tables.rows[site as usize];
        tables.live_rows -= usize::from(row.live > 0);
        row.set_live(row.live.wrapping_add_signed(change), tables.peak);
        tables.live_rows += usize::from(row.live > 0);
        self.store(board::HEADER_WORDS + board::ROW_WORDS * site as usize, row.to_words());
        tables.total = tables.total.wrapping_add_signed(if is_in_total { change } else { 0 });
        if tables.total > tables.peak {
            (tables.peak, tables.rows_at_peak) = (tables.total, tables.live_rows);
        }
        self.store(board::TOTAL, [tables.total, tables.peak]);
    }

    /// Gives a new stack a row, which is an unused one while there are enough of those to find one soon.
    fn define(&self, tables: &mut Tables, stack: u64, slot: &Slot) -> Option<u32> {
        let (len, needed) = (tables.rows.len(), tables.live_rows + tables.rows_at_peak);
        // The freed blocks of a tracked peak still name their rows.
        let site = if len < if tracking::is_on() { MAX_SITES } else { (needed + needed / 8 + 64).min(MAX_SITES) } {
            tables.rows.push(Row::new(stack));
            self.store(board::SITE_COUNT, [len as u64 + 1]);
            len
        } else {
            let is_unused = |&site: &usize| tables.rows[site].live == 0 && tables.rows[site].at_peak(tables.peak) == 0;
            let site = (tables.next_row..len).chain(0..tables.next_row).find(is_unused)?;
            let old = core::mem::replace(&mut tables.rows[site], Row::new(stack));
            tables.by_stack.remove(&old.stack);
            tables.next_row = site + 1;
            site
        };
        self.store(board::SLOTS + board::SLOT_WORDS * site, slot.words().iter().copied());
        tables.by_stack.insert(stack, site as u32);
        Some(site as u32)
    }
}
