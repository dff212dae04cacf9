//! Reading the words of a process that keeps running, without changing what it has resident.
//!
//! Reads go through `/proc/PID/mem`. `process_vm_readv` pins each page, which makes a forked worker copy those that it shares.

use crate::kernel::maps;
use procfs::process::{MMPermissions, MMapPath, MemoryMap};
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

/// No page is smaller.
pub const PAGE: u64 = 4096;
/// The unit of reading. Objects are mostly far apart, and a shorter read costs hardly less.
const PIECE: u64 = 1024;
const PIECE_WORDS: usize = PIECE as usize / 8;
/// The cache takes one part in this many of the job's size, within these bytes. As much again may come back from the disk.
const JOB_SHARE: u64 = 400;
const CACHE_BYTES: [u64; 2] = [1 << 20, 16 << 20];
/// How many pages' states are read at once.
const GROUP: u64 = 512;
/// For how long it is believed that a page is absent, and that it is present. The first may have been written since.
const BELIEVED_TIMES: [Duration; 2] = [Duration::from_millis(10), Duration::from_millis(500)];
/// What the kernel may map into the job for one page that we read from the disk.
const PAGE_IN_BYTES: u64 = 64 << 10;
const MAX_TEXT: usize = 400;

/// Bits of an entry in `/proc/PID/pagemap`.
const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const EXCLUSIVE: u64 = 1 << 56;

/// The states of one group of pages, as the top byte of each entry.
struct Group {
    states: Box<[u8]>,
    read_at: Instant,
}

/// Which pages of a process are resident.
pub struct Residency {
    file: File,
    page_size: u64,
    groups: RefCell<BTreeMap<u64, Group>>,
}

impl Residency {
    pub fn open(process: i32) -> Option<Self> {
        let file = File::open(format!("/proc/{process}/pagemap")).ok()?;
        Some(Self { file, page_size: procfs::page_size(), groups: RefCell::default() })
    }

    fn state(&self, address: u64) -> u64 {
        let (page, mut groups) = (address / self.page_size, self.groups.borrow_mut());
        let state_in = |group: &Group| u64::from(group.states[(page % GROUP) as usize]) << 56;
        let is_valid =
            |group: &&Group| group.read_at.elapsed() < BELIEVED_TIMES[usize::from(state_in(group) & PRESENT != 0)];
        if let Some(group) = groups.get(&(page / GROUP)).filter(is_valid) {
            return state_in(group);
        }
        let mut entries = [[0; 8]; GROUP as usize];
        let _ = self.file.read_at(entries.as_flattened_mut(), page / GROUP * GROUP * 8);
        let states = entries.iter().map(|&entry| (u64::from_ne_bytes(entry) >> 56) as u8).collect();
        state_in(groups.entry(page / GROUP).insert_entry(Group { states, read_at: Instant::now() }).get())
    }

    /// Whether no other process maps the page.
    pub fn is_exclusive(&self, address: u64) -> bool {
        self.state(address) & EXCLUSIVE != 0
    }
}

struct Cache {
    /// For each place, the number of its piece. Piece 0 is never mapped.
    numbers: Vec<u64>,
    pieces: Vec<[[u8; 8]; PIECE_WORDS]>,
}

pub struct Memory {
    pub process: i32,
    /// The readable ones, in order, as they were at the start.
    pub mappings: Vec<MemoryMap>,
    residency: Residency,
    file: File,
    cache: RefCell<Cache>,
    page_ins_left: Cell<u64>,
    is_partial: Cell<bool>,
}

impl Memory {
    /// The process's size bounds the memory that reading it takes.
    pub fn open(process: i32, resident_bytes: u64) -> Option<Self> {
        let count = ((resident_bytes / JOB_SHARE).clamp(CACHE_BYTES[0], CACHE_BYTES[1]) / PIECE) as usize;
        let cache = Cache { numbers: vec![0; count], pieces: vec![[[0; 8]; _]; count] };
        Some(Self {
            process,
            mappings: maps::with_permission(process, 'r'),
            residency: Residency::open(process)?,
            file: File::open(format!("/proc/{process}/mem")).ok()?,
            cache: RefCell::new(cache),
            page_ins_left: Cell::new(resident_bytes / JOB_SHARE / PAGE_IN_BYTES),
            is_partial: Cell::new(false),
        })
    }

    /// Whether something was left unread because it is on the disk.
    pub fn is_partial(&self) -> bool {
        self.is_partial.get()
    }

    /// Makes later reads see the process as it is now.
    pub fn refresh(&self) {
        self.cache.borrow_mut().numbers.fill(0);
    }

    pub fn mapping(&self, address: u64) -> Option<&MemoryMap> {
        let index = self.mappings.partition_point(|map| map.address.1 <= address);
        self.mappings.get(index).filter(|map| map.address.0 <= address)
    }

    /// Whether an address is in a program's or a library's own file, as opposed to a device or a spill file.
    pub fn is_in_module(&self, address: u64) -> bool {
        self.mapping(address).is_some_and(|map| {
            map.perms.contains(MMPermissions::PRIVATE)
                && matches!(&map.pathname, MMapPath::Path(path) if !path.starts_with("/dev") && !is_spill_file(map))
        })
    }

    /// False for a page that has never been written.
    pub fn may_have_contents(&self, address: u64) -> bool {
        self.residency.state(address) & (PRESENT | SWAPPED) != 0 || self.mapping(address).is_some_and(is_spill_file)
    }

    /// A piece that has never been written is zeros.
    #[inline(never)]
    fn load(&self, start: u64, piece: &mut [u8]) {
        let state = self.residency.state(start);
        let is_on_disk =
            state & PRESENT == 0 && (state & SWAPPED != 0 || self.mapping(start).is_some_and(is_spill_file));
        let may_page_in = is_on_disk && self.page_ins_left.get() > 0;
        self.page_ins_left.set(self.page_ins_left.get() - u64::from(may_page_in));
        self.is_partial.set(self.is_partial() || (is_on_disk && !may_page_in));
        if !(state & PRESENT != 0 || may_page_in) || self.file.read_exact_at(piece, start).is_err() {
            piece.fill(0);
        }
    }

    /// The aligned word that holds `address`, or 0 if it cannot be read. It may be as old as the last [`Self::refresh`].
    #[inline]
    pub fn word(&self, address: u64) -> u64 {
        let (number, cache) = (address / PIECE, &mut *self.cache.borrow_mut());
        if number == 0 {
            return 0;
        }
        let place = (((number.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) * cache.numbers.len() as u64) >> 32) as usize;
        if cache.numbers[place] != number {
            cache.numbers[place] = number;
            self.load(number * PIECE, cache.pieces[place].as_flattened_mut());
        }
        u64::from_ne_bytes(cache.pieces[place][(address % PIECE / 8) as usize])
    }

    /// The word at an offset from an address that the job gave, and that may be anything.
    #[inline]
    pub fn field(&self, structure: u64, offset: u64) -> u64 {
        self.word(structure.wrapping_add(offset))
    }

    #[inline]
    pub fn byte(&self, address: u64) -> u8 {
        self.word(address).to_ne_bytes()[(address % 8) as usize]
    }

    /// For an address that is a multiple of 4.
    #[inline]
    pub fn half(&self, address: u64) -> u32 {
        (self.word(address) >> (8 * (address % 8))) as u32
    }

    /// The word as it is now, even if its page has to be read from a library's file. `None` if the process has ended.
    pub fn word_now(&self, address: u64) -> Option<u64> {
        let mut bytes = [0; 8];
        self.file.read_exact_at(&mut bytes, address).ok().map(|()| u64::from_ne_bytes(bytes))
    }

    /// The C string at an address.
    pub fn text(&self, address: u64) -> Option<String> {
        let mut bytes = [0; MAX_TEXT];
        let len = self.file.read_at(&mut bytes, address).ok()?;
        Some(std::ffi::CStr::from_bytes_until_nul(&bytes[..len]).ok()?.to_str().ok()?.to_owned())
    }
}

/// The kernel shows a file that never had a name as `#` and a number. Where a file system has no such files, ours are named.
fn is_spill_file(map: &MemoryMap) -> bool {
    let MMapPath::Path(path) = &map.pathname else { return false };
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    name.ends_with(" (deleted)") && (name.starts_with('#') || name.trim_start_matches('.').starts_with("millpond-"))
}
