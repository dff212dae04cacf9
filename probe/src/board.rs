//! The layout of the shared words in which a process publishes its sampled stacks. It is private to one release.
//!
//! A header is followed by a row for each site, a slot with the stack of each site, the sampled blocks, and the text of Python frames.
//! Rows and slots are reused once a site has no live bytes, so a row holds the [`checksum`] of its slot. Text is only
//! appended: a frame's number is the index of its first word, which holds its line and its length in bytes. The
//! function's name, a zero byte and the file's name follow.

use millpond::__private::sampling::Resource;
use millpond::__private::watch::checksum;

/// The first message of such a board. Its number changes with the layout.
pub const GREETING: &[u8] = b"stacks 3";
/// The name under which the preloaded library describes its first blocks.
pub const FIRST_BLOCKS: &str = "millpond_first_blocks";

/// In the header: how many rows are in use.
pub const SITE_COUNT: usize = 0;
/// In the header: the live bytes of all sites in host memory.
pub const TOTAL: usize = 1;
/// In the header: the highest total so far.
pub const PEAK: usize = 2;
/// In the header: the three words of [`Python::to_words`](crate::cpython::Python::to_words), or zeros.
pub const PYTHON: usize = 3;
/// In the header: how many samples found no room.
pub const LOST: usize = 6;
/// In the header: how many places for live blocks have been used.
pub const LIVE_COUNT: usize = 7;
/// In the header: how many freed blocks have been written.
pub const FREED_COUNT: usize = 8;
/// The length of the header.
pub const HEADER_WORDS: usize = 12;

/// How many sites can have live bytes at a time.
pub const MAX_SITES: usize = 1 << 14;
/// The length of a [`Row`].
pub const ROW_WORDS: usize = 4;
/// Where the slots are.
pub const SLOTS: usize = HEADER_WORDS + ROW_WORDS * MAX_SITES;
/// The length of a [`Slot`].
pub const SLOT_WORDS: usize = 128;
/// The length of a [`Sampled`].
pub const SAMPLED_WORDS: usize = 5;
/// Where the live blocks are. A place that is not in use has the address 0.
pub const LIVE: usize = SLOTS + SLOT_WORDS * MAX_SITES;
/// How many of those are shown. A process with more samples counts the others all the same.
pub const MAX_LIVE: usize = 1 << 16;
/// Where the latest blocks are that were freed after a tracked peak.
pub const FREED: usize = LIVE + SAMPLED_WORDS * MAX_LIVE;
/// The length of that ring.
pub const MAX_FREED: usize = 1 << 14;
/// Where the text is.
pub const TEXT: usize = FREED + SAMPLED_WORDS * MAX_FREED;
/// The length of the board.
pub const WORDS: usize = TEXT + (1 << 20);

/// The weight of one thread.
pub const THREAD_WEIGHT: u64 = 1024;

/// The counters of one site.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Row {
    /// The checksum of its slot.
    pub stack: u64,
    /// The sum of the weights of its live samples.
    pub live: u64,
    /// The process's peak when `live` last changed, and what `live` had been at that peak. So a new peak costs nothing.
    saved: [u64; 2],
}

impl Row {
    /// A site with no live bytes.
    pub fn new(stack: u64) -> Self {
        Self { stack, ..Self::default() }
    }

    /// Its live bytes when the process's total reached `peak`, its highest so far.
    pub fn at_peak(&self, peak: u64) -> u64 {
        if self.saved[0] == peak { self.saved[1] } else { self.live }
    }

    /// `peak` is the highest total before this change.
    pub fn set_live(&mut self, live: u64, peak: u64) {
        (self.saved, self.live) = ([peak, self.at_peak(peak)], live);
    }

    /// As on the board.
    pub fn to_words(self) -> [u64; ROW_WORDS] {
        [self.stack, self.live, self.saved[0], self.saved[1]]
    }

    /// The reverse.
    pub fn from_words([stack, live, saved @ ..]: [u64; ROW_WORDS]) -> Self {
        Self { stack, live, saved }
    }
}

/// One sampled block. Times are by `CLOCK_MONOTONIC`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sampled {
    /// Its first byte.
    pub address: u64,
    /// As it was asked for.
    pub size: u64,
    /// The row of its stack.
    pub site: u32,
    /// The bytes that it stands for.
    pub weight: u64,
    /// When it was allocated.
    pub born_ns: u64,
    /// 0 while it is live.
    pub freed_ns: u64,
}

impl Sampled {
    /// As on the board. The address is written last.
    pub fn to_words(self) -> [u64; SAMPLED_WORDS] {
        [self.size << 16 | u64::from(self.site), self.weight, self.born_ns, self.freed_ns, self.address]
    }

    /// The reverse.
    pub fn from_words([sized, weight, born_ns, freed_ns, address]: [u64; SAMPLED_WORDS]) -> Self {
        Self { address, size: sized >> 16, site: (sized as u16).into(), weight, born_ns, freed_ns }
    }
}

/// One stack: a word of counts, the numbers of its Python frames, two to a word, and its return addresses. Innermost
/// frames come first.
#[derive(Clone)]
pub struct Slot([u64; SLOT_WORDS]);

impl Slot {
    /// The first `own` of the `python` frames are the allocating thread's, and the rest those of a thread that waits.
    pub fn new(resource: Resource, python: &[u32], own: usize) -> Self {
        let mut words = [0; SLOT_WORDS];
        words[0] = u64::from_le_bytes([resource as u8, python.len() as u8, own as u8, 0, 0, 0, 0, 0]);
        for (index, &frame) in python.iter().enumerate() {
            words[1 + index / 2] |= u64::from(frame) << (32 * (index % 2));
        }
        Self(words)
    }

    fn count(&self, byte: usize) -> usize {
        self.0[0].to_le_bytes()[byte].into()
    }

    fn first_address(&self) -> usize {
        1 + self.count(1).div_ceil(2)
    }

    /// Adds an outer call. False if there is no room.
    pub fn push_address(&mut self, address: u64) -> bool {
        let end = self.first_address() + self.count(3);
        self.0.get_mut(end).map(|word| *word = address).inspect(|()| self.0[0] += 1 << 24).is_some()
    }

    /// The words that are in use.
    pub fn words(&self) -> &[u64] {
        &self.0[..(self.first_address() + self.count(3)).min(SLOT_WORDS)]
    }

    /// `None` unless the words are those of the stack with this checksum.
    pub fn from_words(words: [u64; SLOT_WORDS], stack: u64) -> Option<Self> {
        Some(Self(words)).filter(|slot| slot.first_address() <= SLOT_WORDS && checksum(slot.words()) == stack)
    }

    /// What was allocated.
    pub fn resource(&self) -> Resource {
        [Resource::Private, Resource::Shared, Resource::Device, Resource::Thread][self.count(0) % 4]
    }

    /// The numbers of its Python frames.
    pub fn python(&self) -> impl Iterator<Item = u32> {
        (0..self.count(1)).map(|index| (self.0[1 + index / 2] >> (32 * (index % 2))) as u32)
    }

    /// How many of those are the allocating thread's.
    pub fn own_frames(&self) -> usize {
        self.count(2)
    }

    /// Its return addresses.
    pub fn addresses(&self) -> &[u64] {
        &self.words()[self.first_address()..]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_remember_the_peak_of_their_sum() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut rows, mut peak, mut expected) = ([Row::default(); 5], 0, [0; 5]);
        for step in 0..2000 {
            rows[random.usize(..5)].set_live(random.u64(..=step), peak);
            let total = rows.iter().map(|row| row.live).sum();
            if total > peak {
                (peak, expected) = (total, rows.map(|row| row.live));
            }
            assert_eq!(rows.map(|row| Row::from_words(row.to_words()).at_peak(peak)), expected);
        }
    }

    #[test]
    fn a_slot_comes_back_whole_or_not_at_all() {
        let mut slot = Slot::new(Resource::Thread, &[7, u32::MAX, 9], 1);
        let pushed = (1..).take_while(|&address| slot.push_address(address)).count();
        let read = Slot::from_words(slot.0, checksum(slot.words())).unwrap();
        assert_eq!((read.resource(), read.own_frames(), pushed), (Resource::Thread, 1, SLOT_WORDS - 3));
        assert!(read.python().eq([7, u32::MAX, 9]) && read.addresses().iter().copied().eq(1..=pushed as u64));
        assert!(Slot::from_words([u64::MAX; SLOT_WORDS], checksum(slot.words())).is_none());
    }
}
