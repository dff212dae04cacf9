//! Which block of a heap an address is in, from that heap's page map.
//!
//! The job keeps allocating, so nothing is copied beforehand. A slab or a large block is looked up when a pointer first leads
//! into it, and its blocks are then numbered for the marks.

use super::memory::Memory;
use millpond::__private::heap::{MAP_LAYOUT, slab_geometry};
use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};

const GRANULE: u64 = MAP_LAYOUT.granule as u64;
const CHUNK: u64 = MAP_LAYOUT.chunk as u64;
const LEAF_SPAN: u64 = MAP_LAYOUT.leaf_span as u64;
/// The first blocks are cut in steps of this many bytes.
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
    /// The last period in which the page map was seen to have it.
    checked: u32,
}

/// For each granule of a chunk, the index of its span, or 0 until it has been looked up.
type ChunkTable = [u32; (CHUNK / GRANULE) as usize];

#[derive(Default)]
struct Known {
    /// The first is a gap that is never checked.
    spans: Vec<Span>,
    by_start: BTreeMap<u64, u32>,
    /// By leaf and chunk.
    tables: Vec<Option<Box<ChunkTable>>>,
    blocks: usize,
}

pub struct Blocks<'a> {
    pub memory: &'a Memory,
    /// In order: the number of each leaf's addresses, and the leaves for those in the heaps' maps.
    leaves: Vec<(u64, Vec<u64>)>,
    known: RefCell<Known>,
    /// Counts the refreshes, from 1.
    period: Cell<u32>,
    /// The preloaded library's first blocks, which are in no heap.
    first_blocks: Vec<Span>,
}

fn granules_below(granule: u64) -> impl Iterator<Item = u64> {
    (0..granule / GRANULE).rev().map(|number| number * GRANULE)
}

impl<'a> Blocks<'a> {
    /// `maps` are the addresses of the heaps' page maps. `first_blocks` is that of the library's description of those: their
    /// area, its units, and their bits. A leaf that a heap adds later is not seen.
    pub fn new(memory: &'a Memory, maps: &[u64], first_blocks: Option<u64>) -> Self {
        let mapped =
            memory.mappings.iter().map(|map| map.address).filter(|&(_, end)| end <= MAP_LAYOUT.address_limit as u64);
        let numbers: BTreeSet<_> = mapped.flat_map(|(start, end)| start / LEAF_SPAN..=(end - 1) / LEAF_SPAN).collect();
        let leaves_of = |number: u64| {
            let leaves = maps.iter().map(|&map| memory.field(map, MAP_LAYOUT.leaves as u64 + 8 * number));
            (number, leaves.filter(|&leaf| leaf != 0).collect::<Vec<_>>())
        };
        let leaves: Vec<_> = numbers.into_iter().map(leaves_of).filter(|(_, leaves)| !leaves.is_empty()).collect();
        let first_blocks = first_blocks.and_then(|address| read_first_blocks(memory, address)).unwrap_or_default();
        let tables = vec![None; leaves.len() * (LEAF_SPAN / CHUNK) as usize];
        let known = Known { spans: vec![Span::default()], tables, blocks: first_blocks.len(), ..Known::default() };
        Self { memory, leaves, known: RefCell::new(known), period: Cell::new(1), first_blocks }
    }

    /// Makes later lookups see what the job has allocated since.
    pub fn refresh(&self) {
        self.memory.refresh();
        self.period.set(self.period.get() + 1);
    }

    #[inline]
    fn leaf_index(&self, address: u64) -> Option<usize> {
        let number = address / LEAF_SPAN;
        // Most words are no pointers at all.
        let is_near = self.leaves.first()?.0 <= number && number <= self.leaves.last()?.0;
        if is_near { self.leaves.binary_search_by_key(&number, |leaves| leaves.0).ok() } else { None }
    }

    /// The leaf that describes an address, in the map of the heap that has it.
    fn leaf(&self, address: u64) -> Option<u64> {
        let owner =
            |leaf: u64| self.memory.byte(leaf.wrapping_add(MAP_LAYOUT.owners as u64 + address % LEAF_SPAN / CHUNK));
        self.leaves[self.leaf_index(address)?]
            .1
            .iter()
            .copied()
            .find(|&leaf| ![0, MAP_LAYOUT.former_owner].contains(&owner(leaf)))
    }

    pub fn is_in_heap(&self, address: u64) -> bool {
        self.leaf(address).is_some()
    }

    /// The class of a granule's slab or 0, and the word at its start: the slab's id, or a large block's length.
    fn entry(&self, granule: u64) -> Option<(u8, u32)> {
        let (leaf, index) = (self.leaf(granule)?, (granule % LEAF_SPAN / GRANULE) as usize);
        let class = self.memory.byte(leaf.wrapping_add((MAP_LAYOUT.classes + index) as u64));
        Some((class, self.memory.half(leaf.wrapping_add(MAP_LAYOUT.edge_offset(index) as u64))))
    }

    /// Neighbouring slabs of two owners may have the same id, so a run of equal entries can be several slabs long.
    fn read_slab(&self, granule: u64, entry: (u8, u32)) -> Option<Span> {
        let (block_size, slab_bytes) = slab_geometry(entry.0)?;
        let before = granules_below(granule).take_while(|&other| self.entry(other) == Some(entry)).count();
        let start = granule - (before as u64 * GRANULE) % slab_bytes as u64;
        Some(Span {
            start,
            end: start + slab_bytes as u64,
            block_size: block_size as u64,
            class: entry.0,
            ..Span::default()
        })
    }

    /// Only a large block's first granule has an entry, so the search goes down until it meets one, or anything else.
    /// Below `known`, a gap that was just checked, there is no need to look.
    fn read_large(&self, granule: u64, known: Option<Span>) -> Span {
        let mut gap = Span { start: granule, end: granule + GRANULE, ..Span::default() };
        for start in granules_below(granule + GRANULE) {
            if let Some(known) = known.filter(|known| start < known.end) {
                return Span { start: known.start, ..gap };
            }
            let Some((0, word)) = self.entry(start) else { break };
            if let Some(granules) = word.checked_sub(MAP_LAYOUT.is_large) {
                let end = start + u64::from(granules) * GRANULE;
                return if end > granule {
                    Span { start, end, block_size: end - start, ..Span::default() }
                } else {
                    gap
                };
            }
            gap.start = start;
        }
        gap
    }

    /// Whether the page map still has a slab or a large block that was read earlier.
    fn is_unchanged(&self, span: &Span, granule: u64) -> bool {
        let length = MAP_LAYOUT.is_large | (span.block_size / GRANULE) as u32;
        match span.class {
            0 => span.block_size != 0 && self.entry(span.start) == Some((0, length)),
            class => self.entry(granule).is_some_and(|entry| entry.0 == class),
        }
    }

    /// The index of a granule's span, which is checked for this period.
    #[cold]
    fn look_up(&self, granule: u64, known: &mut Known) -> u32 {
        let (checked, below) =
            (self.period.get(), known.by_start.range(..=granule).next_back().map(|(_, &index)| index));
        let span_below = below.map(|index| known.spans[index as usize]);
        if let Some((index, span)) = below.zip(span_below).filter(|(_, span)| granule < span.end)
            && (span.checked == checked || self.is_unchanged(&span, granule))
        {
            known.spans[index as usize].checked = checked;
            return index;
        }
        let gap_below = span_below.filter(|span| span.block_size == 0 && span.checked == checked);
        let span = match self.entry(granule) {
            Some((0, _)) => Some(self.read_large(granule, gap_below)),
            entry => entry.and_then(|entry| self.read_slab(granule, entry)),
        };
        let chunk = granule / CHUNK * CHUNK;
        let span = span.unwrap_or(Span { start: chunk, end: chunk + CHUNK, ..Span::default() });
        let span = Span { first_number: known.blocks, checked, ..span };
        known.blocks += (span.end - span.start).checked_div(span.block_size).map_or(0, |whole| whole as usize + 1);
        // Those that it overlaps are out of date. One of their places is used again, since gaps are read over and over.
        let from =
            span_below.filter(|other| other.end > span.start).map_or(span.start, |other| other.start.min(span.start));
        let mut outdated: Vec<_> =
            known.by_start.extract_if(from..span.end, |_, _| true).map(|(_, index)| index).collect();
        outdated.iter().for_each(|&index| known.spans[index as usize] = Span::default());
        let index = outdated.pop().unwrap_or(known.spans.len() as u32);
        known.spans.resize(known.spans.len().max(index as usize + 1), Span::default());
        known.spans[index as usize] = span;
        known.by_start.insert(span.start, index);
        index
    }

    #[inline]
    fn span(&self, address: u64) -> Option<Span> {
        let chunk = self.leaf_index(address)? * (LEAF_SPAN / CHUNK) as usize + (address % LEAF_SPAN / CHUNK) as usize;
        let (known, granule) = (&mut *self.known.borrow_mut(), (address % CHUNK / GRANULE) as usize);
        let span = known.spans[known.tables[chunk].as_ref().map_or(0, |table| table[granule] as usize)];
        if span.checked == self.period.get() && span.start <= address && address < span.end {
            return Some(span);
        }
        let index = self.look_up(address / GRANULE * GRANULE, known);
        known.tables[chunk].get_or_insert_with(|| Box::new([0; _]))[granule] = index;
        Some(known.spans[index as usize])
    }

    fn first_block(&self, address: u64) -> Option<Span> {
        if address < self.first_blocks.first()?.start || address >= self.first_blocks.last()?.end {
            return None;
        }
        Some(self.first_blocks[self.first_blocks.partition_point(|span| span.end <= address)])
            .filter(|span| span.start <= address)
    }

    /// Takes any word.
    #[inline]
    pub fn find(&self, address: u64) -> Option<Block> {
        let span = match self.span(address) {
            Some(span) if span.block_size != 0 => span,
            _ => self.first_block(address)?,
        };
        let index = (address - span.start) / span.block_size;
        let (start, number) = (span.start + index * span.block_size, span.first_number + index as usize);
        Some(Block { start, size: span.block_size, number, is_in_slab: span.class != 0 })
    }

    /// Every block of every heap, free ones too.
    pub fn all(&self) -> impl Iterator<Item = Block> {
        let chunks = self
            .leaves
            .iter()
            .flat_map(|(number, _)| (number * LEAF_SPAN..(number + 1) * LEAF_SPAN).step_by(CHUNK as usize));
        let granules = chunks
            .filter(|&chunk| self.is_in_heap(chunk))
            .flat_map(|chunk| (chunk..chunk + CHUNK).step_by(GRANULE as usize));
        let spans = granules
            .filter_map(|granule| self.span(granule).filter(|span| span.start == granule && span.block_size != 0));
        spans.flat_map(|Span { start, end, block_size: size, first_number, class, .. }| {
            let block = move |index: u64| Block {
                start: start + index * size,
                size,
                number: first_number + index as usize,
                is_in_slab: class != 0,
            };
            (0..(end - start) / size).map(block)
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
            spans.push(Span { start, end, block_size: end - start, first_number: spans.len(), ..Span::default() });
        }
    }
    Some(spans)
}
