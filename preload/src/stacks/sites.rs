//! The sampled blocks that are live, and their sum for each stack, which is copied to a board.
//!
//! Nothing under the lock here calls `malloc` or takes another lock, so `free` may wait for it wherever it is called.

use super::{native, python};
use core::alloc::{GlobalAlloc, Layout};
use core::hash::{BuildHasher, BuildHasherDefault};
use core::ptr::null_mut;
use core::sync::atomic::AtomicPtr;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use heap::__private::{self as raw, Board, stacks};
use std::collections::HashMap;
use std::hash::DefaultHasher;
use std::sync::{Mutex, MutexGuard};

/// The few tables here get mappings of their own.
struct Mappings;

#[global_allocator]
static MAPPINGS: Mappings = Mappings;

// SAFETY: each block is a new mapping, and nothing in this library is aligned to more than a page.
unsafe impl GlobalAlloc for Mappings {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let (access, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: without `MAP_FIXED` nothing is replaced. The call is raw because libraries hook libc's.
        let start = unsafe { libc::syscall(libc::SYS_mmap, 0usize, layout.size(), access, flags, -1, 0usize) };
        if start == -1 { null_mut() } else { start as *mut u8 }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller gives up one of our mappings.
        unsafe { libc::syscall(libc::SYS_munmap, block, layout.size()) };
    }
}

type Hashing = BuildHasherDefault<DefaultHasher>;

#[derive(Default)]
struct Sites {
    /// `Some(None)` once the watcher has refused it.
    board: Option<Option<Board>>,
    /// A block's site and weight, by its address.
    blocks: HashMap<usize, (u32, u64), Hashing>,
    by_stack: HashMap<u64, u32, Hashing>,
    live: Vec<u64>,
    described_words: usize,
}

/// Null, or a value that is never freed.
static SITES: AtomicPtr<Mutex<Sites>> = AtomicPtr::new(null_mut());
/// The board's pages, for a forked child that cannot take the lock.
static MAPPED: AtomicPtr<libc::c_void> = AtomicPtr::new(null_mut());

fn lock() -> Option<MutexGuard<'static, Sites>> {
    // SAFETY: it is null or never freed.
    unsafe { SITES.load(Acquire).as_ref() }?.lock().ok()
}

fn create() -> Option<MutexGuard<'static, Sites>> {
    let mut room = Vec::new();
    room.try_reserve_exact(1).ok()?;
    room.push(Mutex::default());
    if SITES.compare_exchange(null_mut(), room.as_mut_ptr(), AcqRel, Acquire).is_ok() {
        core::mem::forget(room);
    }
    lock()
}

/// In a forked child. The parent's tables may be half written, and are left as they are.
pub(super) fn start_afresh() {
    SITES.store(null_mut(), Release);
    let board = MAPPED.swap(null_mut(), Relaxed);
    if !board.is_null() {
        // SAFETY: only the tables that were just left refer to the board.
        unsafe { libc::munmap(board, stacks::WORDS * size_of::<u64>()) };
    }
}

pub(super) fn add(block: usize, weight: u64, native: &native::Stack, python: &python::Stack) -> Option<()> {
    let stack = Hashing::new().hash_one((native.addresses(), python));
    let known = lock().or_else(create)?.by_stack.get(&stack).copied();
    let site = known.or_else(|| {
        let text = python.describe();
        lock()?.define(stack, native.addresses(), &text)
    })?;
    let mut sites = lock()?;
    sites.blocks.try_reserve(1).ok()?;
    sites.blocks.insert(block, (site, weight));
    sites.change(site, |live| live + weight)
}

pub(super) fn remove(block: usize) -> Option<()> {
    let mut sites = lock()?;
    let (site, weight) = sites.blocks.remove(&block)?;
    sites.change(site, |live| live - weight)
}

impl Sites {
    fn change(&mut self, site: u32, change: impl FnOnce(u64) -> u64) -> Option<()> {
        let live = &mut self.live[site as usize];
        *live = change(*live);
        self.board.as_ref()?.as_ref()?.words()[stacks::SITES + 2 * site as usize].store(*live, Relaxed);
        Some(())
    }

    /// `None` when the board is full.
    fn define(&mut self, stack: u64, addresses: &[u64], text: &python::Text) -> Option<u32> {
        let open = || raw::open(raw::STACKS, stacks::WORDS).ok();
        let words = self.board.get_or_insert_with(open).as_ref()?.words();
        MAPPED.store(words.as_ptr().cast_mut().cast(), Relaxed);
        let (site, start) = (self.live.len(), stacks::DESCRIPTIONS + self.described_words);
        let text_words = &text.bytes.as_chunks().0[..text.len.div_ceil(8)];
        let room = words.get(start..start + 2 + addresses.len() + text_words.len())?;
        (site < stacks::MAX_SITES && self.live.try_reserve(1).is_ok() && self.by_stack.try_reserve(1).is_ok())
            .then_some(())?;

        let values = [addresses.len() as u64, text.len as u64].into_iter().chain(addresses.iter().copied());
        let values = values.chain(text_words.iter().copied().map(u64::from_ne_bytes));
        room.iter().zip(values).for_each(|(word, value)| word.store(value, Relaxed));
        words[stacks::SITES + 2 * site + 1].store(start as u64, Relaxed);
        self.described_words += room.len();
        words[1].store(self.described_words as u64, Relaxed);
        words[0].store(site as u64 + 1, Release);
        self.live.push(0);
        self.by_stack.insert(stack, site as u32);
        Some(site as u32)
    }
}
