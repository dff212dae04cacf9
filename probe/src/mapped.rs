//! A process's latest anonymous mappings, each with the code that asked for it. The command reads them from outside.

use crate::memory;
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

const KEPT: usize = 1024;

/// The name under which the preloaded library exports its [`Log`].
pub const SYMBOL: &str = "millpond_mapped";

/// One call to `mmap`.
#[derive(Clone, Copy)]
pub struct Mapped {
    /// The first address.
    pub start: usize,
    /// In bytes.
    pub len: usize,
    /// The address that the call returned to.
    pub caller: usize,
}

/// A ring that nobody locks. An entry that is read while it is written is only one wrong vote among many.
#[repr(C)]
pub struct Log {
    count: AtomicUsize,
    entries: [[AtomicUsize; 3]; KEPT],
}

impl Log {
    /// For a static.
    #[expect(clippy::declare_interior_mutable_const)]
    pub const EMPTY: Self =
        Self { count: AtomicUsize::new(0), entries: [const { [const { AtomicUsize::new(0) }; _] }; _] };

    /// Takes the place of the oldest.
    pub fn add(&self, Mapped { start, len, caller }: Mapped) {
        let entry = &self.entries[self.count.fetch_add(1, Relaxed) % KEPT];
        entry.iter().zip([start, len, caller]).for_each(|(word, value)| word.store(value, Relaxed));
    }

    /// The entries of the log at `address` in another process, newest first.
    pub fn read(process: i32, address: usize) -> Option<Vec<Mapped>> {
        let mut bytes = vec![0; size_of::<Self>()];
        (memory::read(process, &[[address, bytes.len()]], &mut bytes) == Ok(bytes.len())).then_some(())?;
        let words: Vec<_> = bytes.as_chunks().0.iter().map(|&word| usize::from_ne_bytes(word)).collect();
        let (count, entries) = (words[0], words[1..].as_chunks().0);
        let mapped = |[start, len, caller]: [usize; 3]| Mapped { start, len, caller };
        Some((0..count).rev().take(KEPT).map(|index| mapped(entries[index % KEPT])).collect())
    }
}
