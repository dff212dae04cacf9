//! Which of a pool's bytes are free, and where a new block goes. It makes plans, and no system call of a source.

pub(super) mod classes;
mod growth;
mod index;
mod pages;
mod regions;
mod relocation;
mod segments;
mod slabs;
#[cfg_attr(not(native), allow(dead_code))]
mod spare_word;
mod spares;
mod sweep;
mod zeros;

pub(super) use growth::Growth;
pub(super) use pages::{Pages, Release};
pub(super) use relocation::Relocation;
pub(super) use spare_word::SpareWord;
pub(super) use zeros::{Stale, Zeros};

use super::source::Traits;
use crate::metrics::{ClassStats, Usage};
use crate::os::Span;
use crate::space::GRANULE;
use slabs::Slabs;
use spares::Spares;

/// The most blocks of one class in the transfer cache. That is emptied under the lock, before the pool grows,
/// unless it is a small share of the pool.
const MAX_TRANSFER_BLOCKS: usize = 1024;

pub(super) struct Stock {
    pub(super) pages: Pages,
    pub(super) zeros: Zeros,
    slabs: Slabs,
    spares: Spares,
    /// The transfer cache: free blocks by class, on their way from one thread's cache to another's.
    transfer: [Vec<usize>; classes::COUNT],
    transfer_bytes: usize,
}

impl Stock {
    pub(super) fn new(traits: Traits, budget: usize) -> Self {
        Self {
            pages: Pages::new(traits, budget),
            zeros: Zeros::default(),
            slabs: Slabs::new(),
            spares: Spares::default(),
            transfer: [const { Vec::new() }; _],
            transfer_bytes: 0,
        }
    }

    /// A block of `size` bytes, which is rounded, on pages that are committed and within the budget.
    pub(super) fn take_warm(&mut self, size: usize) -> Option<Span> {
        let stored = classes::class_of(size).and_then(|class| self.take_from_transfer(class));
        let found = stored.or_else(|| self.slabs.take(size)).map(|start| Span::at(start, size));
        let found = found.or_else(|| self.pages.take_warm(size.max(GRANULE)).map(|span| self.cut(span, size)));
        let is_worth_emptying = self.transfer_bytes > self.pages.in_use / 32;
        found.or_else(|| (is_worth_emptying && self.empty_transfer()).then(|| self.take_warm(size))?)
    }

    /// The block of `size` bytes for which `span` was taken from the pages.
    pub(super) fn cut(&mut self, span: Span, size: usize) -> Span {
        if size < GRANULE { Span::at(self.slabs.add(span.start, size), size) } else { span }
    }

    /// By how much the held pages shrink when `block` comes back.
    pub(super) fn freed_by(&self, block: Span) -> usize {
        if block.len() < GRANULE && !self.slabs.is_alone(block) { 0 } else { self.pages.freed_by(block.outer(GRANULE)) }
    }

    /// The part of the budget that `block` needs to become `size` bytes long.
    pub(super) fn cost_of_growth(&self, block: Span, size: usize) -> usize {
        self.pages.cost(size).saturating_sub(self.freed_by(block))
    }

    pub(super) fn put(&mut self, block: Span) {
        self.drop_spare_of(block);
        if let Some(span) = if block.len() < GRANULE { self.slabs.put(block) } else { Some(block) } {
            self.pages.put(span);
        }
    }

    pub(super) fn take_from_transfer(&mut self, class: usize) -> Option<usize> {
        self.transfer[class].pop().inspect(|_| self.transfer_bytes -= classes::size_of(class))
    }

    /// Takes back a block that is likely to be wanted again at this size.
    pub(super) fn put_in_transfer(&mut self, class: usize, start: usize) {
        let size = classes::size_of(class);
        if self.transfer[class].len() == MAX_TRANSFER_BLOCKS {
            return self.put(Span::at(start, size));
        }
        self.transfer[class].push(start);
        self.transfer_bytes += size;
    }

    /// Returns whether there was anything in it.
    pub(super) fn empty_transfer(&mut self) -> bool {
        let was_filled = self.transfer_bytes > 0;
        for class in (0..classes::COUNT).filter(|_| was_filled) {
            while let Some(start) = self.take_from_transfer(class) {
                self.put(Span::at(start, classes::size_of(class)));
            }
        }
        was_filled
    }

    /// `cached` is the bytes that are out, but that no user holds.
    pub(super) fn usage(&self, cached: usize) -> Usage {
        let (committed, in_use, stranded) = (self.pages.committed, self.pages.in_use, self.slabs.stranded());
        let cached = cached + self.transfer_bytes + self.spare_bytes();
        Usage { committed, live: in_use - stranded - cached, cached, stranded, idle: committed - in_use, ..Usage::ZERO }
    }

    pub(super) fn class_stats(&self) -> Vec<ClassStats> {
        classes::SLAB_CLASSES.iter().map(|class| self.slabs.stats(class, self.transfer[class.index].len())).collect()
    }
}
