//! Which block of a heap an address is in, from that heap's page map.
//!
//! The job keeps allocating, so nothing is copied beforehand. A slab or a large block is looked up when a pointer first leads
//! into it, and its blocks are then numbered for the marks.

use super::memory::Memory;
use millpond::__private::heap::{MAP_LAYOUT, slab_geometry};
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;

const GRANULE: u64 = MAP_LAYOUT.granule as u64;
const RECENT: usize = 2048;
const UNIT: u64 = 16;

/// Whether it is live or free is not known.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Block {
    pub start: u64,
    pub size: u64,
    /// Counts from 0, in the order in which blocks are found.
    pub number: usize,
    pub is_in_slab: bool,
}

/// A slab, a large block, or addresses that hold neither.
#[derive(Clone, Copy, Default)]
struct Span {
    start: u64,
    end: u64,
    /// 0 for a gap.
    block_size: u64,
    first_number: usize,
    /// 0 unless it is a slab.
    class: u8,
}

pub struct Blocks<'a> {
    memory: &'a Memory,
    /// The addresses of the heaps' page maps.
    maps: Vec<u64>,
    spans: RefCell<BTreeMap<u64, Span>>,
    gaps: RefCell<BTreeMap<u64, Span>>,
    /// By a hash of the granule: its number, and its span.
    recent: Box<[Cell<(u64, Span)>]>,
    /// The preloaded library's first blocks, which are in no heap.
    first_blocks: Vec<Span>,
    count: Cell<usize>,
}

fn containing(spans: &BTreeMap<u64, Span>, address: u64) -> Option<Span> {
    spans.range(..=address).next_back().map(|(_, &span)| span).filter(|span| address < span.end)
}

impl<'a> Blocks<'a> {
    /// `first_blocks` is the address of the library's description of those: their area, its units, and their bits.
    pub fn new(memory: &'a Memory, maps: Vec<u64>, first_blocks: Option<u64>) -> Self {
        let first_blocks = first_blocks.and_then(|address| read_first_blocks(memory, address)).unwrap_or_default();
        let (spans, gaps) = Default::default();
        let recent = (0..RECENT).map(|_| Cell::default()).collect();
        Self { memory, maps, spans, gaps, recent, count: Cell::new(first_blocks.len()), first_blocks }
    }

    /// Makes later lookups see what the job has allocated since.
    pub fn refresh(&self) {
        self.memory.refresh();
        self.gaps.borrow_mut().clear();
        self.recent.iter().for_each(|entry| entry.set(Default::default()));
    }

    /// The leaf that describes an address, in the map of the heap that has it.
    fn leaf(&self, address: u64) -> Option<u64> {
        let (index, within) = (address / MAP_LAYOUT.leaf_span as u64, address % MAP_LAYOUT.leaf_span as u64);
        let mut leaves = self.maps.iter().map(|map| self.memory.field(*map, MAP_LAYOUT.leaves as u64 + 8 * index));
        leaves.find(|&leaf| {
            let owner =
                || self.memory.byte(leaf.wrapping_add(MAP_LAYOUT.owners as u64 + within / MAP_LAYOUT.chunk as u64));
            leaf != 0 && ![0, MAP_LAYOUT.former_owner].contains(&owner())
        })
    }

    pub fn is_in_heap(&self, address: u64) -> bool {
        address < MAP_LAYOUT.address_limit as u64 && self.leaf(address).is_some()
    }

    /// The class of a granule's slab or 0, and the word at its start: the slab's id, or a large block's length.
    fn entry(&self, granule: u64) -> Option<(u8, u32)> {
        let (leaf, index) = (self.leaf(granule)?, granule as usize % MAP_LAYOUT.leaf_span / MAP_LAYOUT.granule);
        let class = self.memory.byte(leaf.wrapping_add((MAP_LAYOUT.classes + index) as u64));
        Some((class, self.memory.half(leaf.wrapping_add(MAP_LAYOUT.edge_offset(index) as u64))))
    }

    fn granules_below(granule: u64) -> impl Iterator<Item = u64> {
        (0..granule / GRANULE).rev().map(|number| number * GRANULE)
    }

    /// Neighbouring slabs of two owners may have the same id, so a run of equal entries can be several slabs long.
    fn read_slab(&self, granule: u64, entry: (u8, u32)) -> Option<Span> {
        let (block_size, slab_bytes) = slab_geometry(entry.0)?;
        let before = Self::granules_below(granule).take_while(|&other| self.entry(other) == Some(entry)).count();
        let start = granule - (before as u64 * GRANULE) % slab_bytes as u64;
        let (end, block_size) = (start + slab_bytes as u64, block_size as u64);
        Some(Span { start, end, block_size, first_number: 0, class: entry.0 })
    }

    /// Only a large block's first granule has an entry, so the search goes down until it meets one, or anything else.
    fn read_large(&self, granule: u64) -> Span {
        let mut gap = Span { start: granule, end: granule + GRANULE, ..Span::default() };
        for start in Self::granules_below(granule + GRANULE) {
            let Some((0, word)) = self.entry(start) else { break };
            if let Some(granules) = word.checked_sub(MAP_LAYOUT.is_large) {
                let end = start + u64::from(granules) * GRANULE;
                return if end > granule {
                    Span { start, end, block_size: end - start, ..Span::default() }
                } else {
                    gap
                };
            }
            if let Some(known) = containing(&self.gaps.borrow(), start) {
                return Span { start: known.start, ..gap };
            }
            gap.start = start;
        }
        gap
    }

    #[cold]
    fn look_up(&self, granule: u64) -> Option<Span> {
        let entry = self.entry(granule)?;
        let known = containing(&self.spans.borrow(), granule);
        if let Some(known) = known.filter(|known| known.class == entry.0).or(containing(&self.gaps.borrow(), granule)) {
            return Some(known);
        }
        let span = if entry.0 == 0 { self.read_large(granule) } else { self.read_slab(granule, entry)? };
        if span.block_size == 0 {
            self.gaps.borrow_mut().insert(span.start, span);
            return Some(span);
        }
        let span = Span { first_number: self.count.get(), ..span };
        self.count.set(span.first_number + (span.end - span.start).div_ceil(span.block_size) as usize);
        let mut spans = self.spans.borrow_mut();
        spans.extract_if(known.map_or(span.start, |known| known.start.min(span.start))..span.end, |_, _| true).count();
        spans.insert(span.start, span);
        Some(span)
    }

    #[inline]
    fn span(&self, address: u64) -> Span {
        let (number, place) = (address / GRANULE, &self.recent[(address / GRANULE) as usize % RECENT]);
        if place.get().0 != number {
            place.set((number, self.look_up(number * GRANULE).unwrap_or_default()));
        }
        place.get().1
    }

    /// Takes any word.
    #[inline]
    pub fn find(&self, address: u64) -> Option<Block> {
        if !(GRANULE..MAP_LAYOUT.address_limit as u64).contains(&address) {
            return None;
        }
        let mut span = self.span(address);
        if span.block_size == 0 {
            let index = self.first_blocks.partition_point(|span| span.end <= address);
            span = *self.first_blocks.get(index).filter(|span| span.start <= address)?;
        }
        let index = (address - span.start) / span.block_size;
        let (start, number) = (span.start + index * span.block_size, span.first_number + index as usize);
        Some(Block { start, size: span.block_size, number, is_in_slab: span.class != 0 })
    }

    /// Every block of every heap, free ones too.
    pub fn all(&self) -> impl Iterator<Item = Block> {
        let chunk = MAP_LAYOUT.chunk as u64;
        let mappings = self.memory.mappings.iter().map(|map| map.address);
        let mut next = 0;
        mappings
            .flat_map(move |(start, end)| (start / chunk..end.div_ceil(chunk)).map(move |index| index * chunk))
            .flat_map(move |start| {
                // Several mappings may lie in one chunk.
                let mut at = start.max(std::mem::replace(&mut next, start + chunk));
                let end = if self.is_in_heap(start) { start + chunk } else { start };
                std::iter::from_fn(move || {
                    while at < end {
                        let block = self.find(at);
                        let span_end = self.span(at).end.max(at + 1);
                        let here = std::mem::replace(
                            &mut at,
                            block.map_or(span_end, |block| (block.start + block.size).min(span_end)),
                        );
                        if let Some(block) = block.filter(|block| block.start == here) {
                            return Some(block);
                        }
                        at = if block.is_none() { at.next_multiple_of(GRANULE) } else { at };
                    }
                    None
                })
            })
    }
}

fn read_first_blocks(memory: &Memory, description: u64) -> Option<Vec<Span>> {
    let [area, units, bits] = [0, 8, 16].map(|offset| memory.word_now(description + offset));
    let (area, units, bits) = (area?, units.filter(|&units| units <= 1 << 20)?, bits?);
    // Each 64 units have three words: which are used, which begin a block, and which end one.
    let has_bit = |unit: u64, word: u64| memory.field(bits, 8 * (3 * (unit / 64) + word)) >> (unit % 64) & 1 != 0;
    let (mut spans, mut start) = (Vec::new(), None);
    for unit in 0..units {
        start = if has_bit(unit, 1) { area.checked_add(unit * UNIT) } else { start };
        if let Some(start) = start.take_if(|_| has_bit(unit, 2)) {
            let end = area.checked_add((unit + 1) * UNIT)?;
            spans.push(Span { start, end, block_size: end - start, first_number: spans.len(), class: 0 });
        }
    }
    Some(spans)
}
