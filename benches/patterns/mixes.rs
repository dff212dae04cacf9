//! Programs that are drawn from a seed, so that no list of patterns can be tuned to. Each has a few kinds of block, which differ
//! in their size, their call, how much of them is written and how long they live.

use crate::block::{Block, PAGE};
use fastrand::Rng;
use std::collections::VecDeque;

/// What each kind asks for in all, and the most blocks that this may be.
const TURNOVER: usize = 3 << 29;
const MAX_BLOCKS: usize = 2_000_000;

#[derive(Clone, Copy, Debug)]
enum Call {
    Malloc,
    Calloc,
    Aligned,
    /// Made in steps of half as much again.
    Appended,
    /// Asked for at three times its size, and cut down.
    Cut,
}

#[derive(Clone, Copy, Debug)]
enum Use {
    Filled,
    /// Only the first share of this many.
    Front(usize),
    Header,
    /// One byte in so many pages.
    Scattered(usize),
}

#[derive(Clone, Copy, Debug)]
enum Life {
    Temporary,
    Queue,
    Cache,
    Epoch,
    Kept,
}

#[derive(Clone, Copy, Debug)]
struct Kind {
    shortest: usize,
    longest: usize,
    call: Call,
    used: Use,
    life: Life,
    /// How many a thread holds at most, and how many it makes.
    held: usize,
    made: usize,
}

#[derive(Debug)]
pub struct Mix {
    threads: usize,
    kinds: Vec<Kind>,
}

impl Kind {
    fn draw(random: &mut Rng, threads: usize, like: Option<&Self>) -> Self {
        let own_size = 2f64.powf(6.0 + 19.5 * random.f64()) as usize;
        let shortest = like.filter(|_| random.bool()).map_or(own_size, |like| like.shortest);
        let longest = shortest * random.choice([2, 2, 3, 4]).unwrap() / 2;
        let call = random.choice([Call::Malloc, Call::Calloc, Call::Aligned, Call::Appended, Call::Cut]).unwrap();
        let used = [Use::Front(random.usize(2..5)), Use::Header, Use::Scattered(random.usize(2..12))];
        let life = random.choice([Life::Temporary, Life::Queue, Life::Cache, Life::Epoch, Life::Kept]).unwrap();
        let each = |bytes: usize| (bytes / shortest.midpoint(longest)).min(MAX_BLOCKS).div_ceil(threads).max(1);
        let held = each(random.usize(48 << 20..400 << 20));
        Self {
            shortest,
            longest,
            call: if random.bool() { Call::Malloc } else { call },
            used: if random.bool() { Use::Filled } else { random.choice(used).unwrap() },
            life,
            held,
            made: if let Life::Kept = life { held } else { each(TURNOVER) },
        }
    }

    fn write(&self, block: &mut Block, start: usize, end: usize) {
        match self.used {
            Use::Filled => block.write(start..end),
            Use::Front(share) => block.write(start..start + (end - start) / share),
            Use::Header => block.write(start..end.min(start + 48)),
            Use::Scattered(pages) => (start..end).step_by(pages * PAGE).for_each(|at| block.write(at..at + 1)),
        }
    }

    fn make(&self, len: usize) -> Block {
        let mut written = if let Call::Appended = self.call { len.div_ceil(10) } else { len };
        let mut block = match self.call {
            Call::Malloc | Call::Appended => Block::new(written),
            Call::Calloc => Block::zeroed(len),
            Call::Aligned => Block::aligned(128, len),
            Call::Cut => Block::new(3 * len),
        };
        self.write(&mut block, 0, written);
        while block.len != len {
            block.resize((written + written.div_ceil(2)).min(len));
            let end = block.len;
            self.write(&mut block, std::mem::replace(&mut written, end), end);
        }
        block
    }

    fn step(&self, held: &mut VecDeque<Block>, random: &mut Rng) {
        match self.life {
            Life::Queue if held.len() == self.held => drop(held.pop_front()),
            Life::Cache if held.len() == self.held => drop(held.swap_remove_back(random.usize(..self.held))),
            Life::Epoch if held.len() == self.held => held.clear(),
            _ => {}
        }
        let block = self.make(random.usize(self.shortest..=self.longest));
        held.extend(Some(block).filter(|_| !matches!(self.life, Life::Temporary)));
    }
}

impl Mix {
    pub fn new(seed: u64) -> Self {
        let random = &mut Rng::with_seed(seed);
        let (threads, mut kinds) = (random.choice([1, 1, 1, 3, 6]).unwrap(), Vec::new());
        for _ in 0..random.usize(1..=3) {
            kinds.push(Kind::draw(random, threads, kinds.first()));
        }
        Self { threads, kinds }
    }

    pub fn run(&self) {
        let steps = self.kinds.iter().map(|kind| kind.made).max().unwrap_or(0);
        let work = |thread: usize| {
            let mut random = Rng::with_seed(thread as u64);
            let mut held = Vec::from_iter(self.kinds.iter().map(|kind| VecDeque::with_capacity(kind.held)));
            for step in 0..steps {
                let is_due = |(kind, _): &(&Kind, _)| step * kind.made % steps < kind.made;
                self.kinds.iter().zip(&mut held).filter(is_due).for_each(|(kind, held)| kind.step(held, &mut random));
            }
            std::mem::forget(held);
        };
        std::thread::scope(|scope| {
            (1..self.threads).for_each(|thread| _ = scope.spawn(move || work(thread)));
            work(0);
        });
    }
}
