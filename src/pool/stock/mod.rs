//! Which of a pool's bytes are free, and where a new block goes. It makes plans, and no system call of a source.

pub(super) mod classes;
mod growth;
mod index;
mod pages;
mod regions;
mod segments;
mod slabs;
mod sweep;

pub(super) use growth::Growth;
pub(super) use pages::Pages;

use super::source::Traits;
use crate::metrics::{ClassStats, Usage};
use crate::os::Span;
use crate::space::GRANULE;
use slabs::Slabs;

/// The most blocks of one class that wait in the store. It is emptied under the lock, before the pool grows,
/// unless it is a small share of the pool.
const STORE_BLOCKS: usize = 1024;

pub(super) struct Stock {
    pub(super) pages: Pages,
    slabs: Slabs,
    /// Free blocks by class, on their way from one thread's cache to another's.
    store: [Vec<usize>; classes::COUNT],
    stored: usize,
}

impl Stock {
    pub(super) fn new(traits: Traits, budget: usize) -> Self {
        Self { pages: Pages::new(traits, budget), slabs: Slabs::new(), store: [const { Vec::new() }; _], stored: 0 }
    }

    /// A block of `size` bytes, which is rounded, on pages that are committed and within the budget.
    pub(super) fn take_warm(&mut self, size: usize) -> Option<Span> {
        let stored = classes::class_of(size).and_then(|class| self.take_stored(class));
        let found = stored.or_else(|| self.slabs.take(size)).map(|start| Span::at(start, size));
        let found = found.or_else(|| self.pages.take_warm(size.max(GRANULE)).map(|span| self.cut(span, size)));
        let is_worth_emptying = self.stored > self.pages.in_use / 32;
        found.or_else(|| (is_worth_emptying && self.empty_store()).then(|| self.take_warm(size))?)
    }

    /// The block of `size` bytes for which `span` was taken from the pages.
    pub(super) fn cut(&mut self, span: Span, size: usize) -> Span {
        if size < GRANULE { Span::at(self.slabs.add(span.start, size), size) } else { span }
    }

    pub(super) fn put(&mut self, block: Span) {
        if let Some(span) = if block.len() < GRANULE { self.slabs.put(block) } else { Some(block) } {
            self.pages.put(span);
        }
    }

    pub(super) fn take_stored(&mut self, class: usize) -> Option<usize> {
        self.store[class].pop().inspect(|_| self.stored -= classes::size_of(class))
    }

    /// Takes back a block that is likely to be wanted again at this size.
    pub(super) fn store(&mut self, class: usize, start: usize) {
        let size = classes::size_of(class);
        if self.store[class].len() == STORE_BLOCKS {
            return self.put(Span::at(start, size));
        }
        self.store[class].push(start);
        self.stored += size;
    }

    /// Returns whether there was anything in it.
    pub(super) fn empty_store(&mut self) -> bool {
        let was_filled = self.stored > 0;
        for class in (0..classes::COUNT).filter(|_| was_filled) {
            while let Some(start) = self.take_stored(class) {
                self.put(Span::at(start, classes::size_of(class)));
            }
        }
        was_filled
    }

    /// `cached` is the bytes that are out, but that no user holds.
    pub(super) fn usage(&self, cached: usize) -> Usage {
        let (committed, in_use, stranded) = (self.pages.committed, self.pages.in_use, self.slabs.stranded());
        let cached = cached + self.stored;
        Usage { committed, live: in_use - stranded - cached, cached, stranded, idle: committed - in_use, metadata: 0 }
    }

    pub(super) fn class_stats(&self) -> Vec<ClassStats> {
        classes::SLAB_CLASSES.iter().map(|class| self.slabs.stats(class, self.store[class.index].len())).collect()
    }
}
