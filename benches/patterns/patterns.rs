//! The patterns. Each takes a block size and a count.

use crate::block::{Block, PAGE};
use fastrand::Rng;
use std::collections::VecDeque;
use std::hint::black_box;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

pub struct Pattern {
    pub name: &'static str,
    pub run: fn(usize, usize),
    pub size: usize,
    pub count: usize,
}

macro_rules! patterns {
    ($($(#[doc = $doc:literal])* fn $name:ident($size:ident = $default_size:expr, $count:ident = $default_count:expr) $body:block)*) => {
        $($(#[doc = $doc])* fn $name($size: usize, $count: usize) $body)*

        pub const PATTERNS: &[Pattern] =
            &[$(Pattern { name: stringify!($name), run: $name, size: $default_size, count: $default_count }),*];
    };
}

fn many(count: usize, block: impl FnMut() -> Block) -> Vec<Block> {
    std::iter::repeat_with(block).take(count).collect()
}

patterns! {
    /// zlib: each short response gets a new stream, with a cleared hash table and three buffers that it barely uses.
    fn compressed_responses(size = 64 * KIB, count = 100_000) {
        for _ in 0..count {
            black_box([Block::filled(size / 10), Block::filled(size)]);
            black_box([(); 3].map(|()| Block::new(size).written(0..size / 64)));
        }
    }

    /// Coroutine libraries: stacks with a guard page, of which the top is used.
    fn coroutine_stacks(size = 256 * KIB, count = 40_000) {
        let mut stacks = VecDeque::new();
        for _ in 0..count {
            let mut stack = Block::aligned(PAGE, size).written(size - size.min(6000) / 2..size);
            stack.guard(true);
            stacks.push_back(stack);
            if stacks.len() > (count / 20).min(10_000) {
                stacks.pop_front().iter_mut().for_each(|stack| stack.guard(false));
            }
        }
        stacks.iter_mut().for_each(|stack| stack.guard(false));
    }

    /// Arrow's builders and `std::vector`: the capacity doubles by a copy, and the last one is partly used.
    fn doubling_builders(size = 4 * MIB, count = 150) {
        let mut random = Rng::with_seed(1);
        black_box(many(count, || {
            let (len, mut block) = (random.usize(size / 4..size), Block::aligned(64, 64));
            while block.len < len {
                block = Block::aligned(64, 2 * block.len).written(0..len.min(2 * block.len));
            }
            block
        }));
    }

    /// CPython's strings and lists, and many loggers: buffers side by side that grow by `realloc` in small steps.
    fn growing_buffers(size = 2 * MIB, count = 100) {
        let mut buffers = many(count, || Block::filled(100));
        while buffers[0].len < size {
            for buffer in &mut buffers {
                let old = buffer.len;
                buffer.resize(old + old / 8 + 6);
                buffer.write(old..buffer.len);
            }
        }
    }

    /// Frameworks that allocate all of a step's outputs, and fill them afterwards.
    fn filled_after_all_are_made(size = MIB, count = 200) {
        for _ in 0..8 {
            many(count, || Block::new(size)).iter_mut().for_each(|output| output.write(0..size));
        }
    }

    /// `np.zeros` as a default value, which is only read.
    fn zeros_that_are_only_read(size = 16 * MIB, count = 40) {
        black_box(many(count, || {
            let zeros = Block::zeroed(size);
            (0..size).step_by(PAGE).for_each(|offset| _ = zeros.read(offset));
            zeros
        }));
    }

    /// `np.bincount` and Bloom filters: a zeroed table with a few entries on each page.
    fn histograms(size = 8 * MIB, count = 400) {
        let mut random = Rng::with_seed(1);
        for _ in 0..count {
            let mut table = Block::zeroed(size);
            (0..size / PAGE * 2).map(|_| random.usize(..size)).for_each(|bin| table.write(bin..bin + 1));
        }
    }

    /// Hash tables that are sized for the worst case, and kept with a few entries.
    fn mostly_empty_tables(size = 2 * MIB, count = 2000) {
        let mut random = Rng::with_seed(1);
        black_box(many(count, || {
            black_box(Block::filled(size / 4));
            (0..8).map(|_| random.usize(..size)).fold(Block::zeroed(size), |table, entry| table.written(entry..entry + 1))
        }));
    }

    /// NumPy's temporaries, for which it asks for huge pages.
    fn advised_temporaries(size = 6 * MIB, count = 600) {
        let temporary = || Block::new(size).ask_for_huge_pages().written(0..size);
        (0..count).fold(temporary(), |_last, _| [temporary(), temporary()].into_iter().last().expect("two"));
    }

    /// A network server: one thread receives a packet into a buffer for the longest, and another handles and frees it.
    fn received_packets(size = 64 * KIB, count = 500_000) {
        let (sender, packets) = std::sync::mpsc::sync_channel::<[Block; 16]>(16);
        let handler = std::thread::spawn(move || packets.into_iter().count());
        for _ in 0..count / 16 {
            sender.send([(); 16].map(|()| Block::new(size).written(0..size.min(1500)))).expect("the handler runs");
        }
        drop(sender);
        handler.join().expect("the handler ends");
    }

    /// Protobuf's and LevelDB's arenas: each message fills a few blocks, and the start of one more.
    fn message_arenas(size = 32 * KIB, count = 100_000) {
        let (mut random, mut messages) = (Rng::with_seed(1), Vec::from_iter((0..count / 50 + 1).map(|_| Vec::new())));
        for _ in 0..count {
            let len = random.usize(1..3 * size);
            let blocks = (0..len).step_by(size).map(|done| Block::new(size).written(0..size.min(len - done)));
            let slot = random.usize(..messages.len());
            messages[slot] = blocks.collect();
        }
    }

    /// A job that turns from filled arrays to worst-case buffers of another size, and back.
    fn phases(size = 4 * MIB, count = 60) {
        for _ in 0..4 {
            black_box(many(count, || Block::filled(size)));
            let _buffers = many(4 * count, || Block::new(size / 4).written(0..64));
            black_box(many(count, || Block::filled(size)));
        }
    }

    /// A build tool or a shell: works on temporaries, and forks a child that ends at once.
    fn fork_for_each_task(size = MIB, count = 40) {
        let _kept = many(count, || Block::filled(size));
        for _ in 0..40 {
            black_box(many(count / 2, || Block::filled(size)));
            // SAFETY: the child only ends, and `wait` takes null.
            unsafe { if libc::fork() == 0 { libc::_exit(0) } else { libc::wait(std::ptr::null_mut()) } };
        }
    }

    /// Images with padded rows, and programs that touch each page to reserve it.
    fn touched_on_every_page(size = 3 * MIB, count = 1500) {
        let (mut random, mut held) = (Rng::with_seed(1), many(count / 30 + 1, || Block::new(1)));
        for _ in 0..count {
            let (len, slot) = (random.usize(size / 2..size), random.usize(..held.len()));
            held[slot] = (100..len).step_by(PAGE).fold(Block::new(len), |block, offset| block.written(offset..offset + 1));
        }
    }

    /// Each batch's records get buffers for their longest form, and all are dropped together.
    fn barely_written_batches(size = 128 * KIB, count = 2000) {
        let mut random = Rng::with_seed(1);
        for _ in 0..30 {
            black_box(many(count, || Block::new(random.usize(size / 2..size)).written(0..100)));
        }
    }

    /// A parser's buffer for each document: half used, grown once for a long one, and dropped.
    fn half_used_and_grown(size = 512 * KIB, count = 10_000) {
        for _ in 0..count {
            let (mut buffer, _neighbour) = (Block::new(size).written(0..size / 2), Block::filled(size / 8));
            buffer.resize(2 * size);
        }
    }
}
