//! Reading sampled stacks from their boards, and giving equal stacks one number across processes.

use super::boards::Board;
use super::maps;
use crate::recording::{MAX_SITES, Module, Place, Recorder, Site, kib};
use millpond::__private::stacks;
use procfs::process::MMapPath;
use std::cell::LazyCell;
use std::cmp::Reverse;
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::hash::{BuildHasher, RandomState};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

/// A site is followed from this many live bytes.
const LEAST_BYTES: u64 = 512 << 10;
const MOST_BYTES: u64 = 1 << 48;

/// A site as a process describes it, with each address as a file and an offset.
#[derive(Hash)]
struct Stack {
    calls: Vec<(PathBuf, u64)>,
    python: Vec<Place>,
}

struct Code {
    addresses: Range<u64>,
    offset: u64,
    path: PathBuf,
}

#[derive(Default)]
pub struct Sites {
    hashing: RandomState,
    /// For each board, the hashes of its stacks by their indices.
    hashes: HashMap<u64, HashMap<usize, u64>>,
    numbers: HashMap<u64, u32>,
    /// The boards' own pages, by process.
    pub overhead: HashMap<i32, u64>,
}

fn code(process: i32) -> Vec<Code> {
    let mappings = maps::with_permission(process, 'x').into_iter();
    let code = mappings.filter_map(|map| {
        let MMapPath::Path(path) = map.pathname else { return None };
        Some(Code { addresses: map.address.0..map.address.1, offset: map.offset, path })
    });
    code.collect()
}

fn read_stack(board: &Board, start: u64, code: &[Code]) -> Option<Stack> {
    let [count, len] = <[u64; 2]>::try_from(board.words(start as usize, 2)?).ok()?.map(|word| word as usize);
    (count <= stacks::MAX_FRAMES && len <= stacks::MAX_TEXT && !code.is_empty()).then_some(())?;
    let words = board.words(start as usize + 2, count + len.div_ceil(8))?;
    // A return address is just after its call.
    let calls = words[..count].iter().map(|address| address.wrapping_sub(1)).filter_map(|address| {
        let code = code.iter().find(|code| code.addresses.contains(&address))?;
        Some((code.path.clone(), address - code.addresses.start + code.offset))
    });
    let text: Vec<_> = words[count..].iter().flat_map(|word| word.to_ne_bytes()).take(len).collect();
    let fields: Vec<_> = String::from_utf8_lossy(&text).split('\0').map(str::to_owned).collect();
    let python = fields.as_chunks().0.iter().cloned().map(|[line, function, file]| Place {
        function: Some(function),
        file: Some(file),
        line: line.parse().ok().filter(|&line| line > 0),
        address: None,
    });
    Some(Stack { calls: calls.collect(), python: python.collect() })
}

fn record(Stack { calls, python }: Stack, recorder: &mut Recorder) -> u32 {
    let calls = calls.into_iter().map(|(path, offset)| {
        let (bytes, modified) = path.metadata().map_or((0, 0), |file| (file.size(), file.mtime()));
        (recorder.module(Module { path: path.display().to_string(), bytes, modified }), offset)
    });
    let site = Site { calls: calls.collect(), python };
    recorder.site(site)
}

impl Sites {
    /// The largest sites of the tree, in order of their numbers, with their live KiB.
    pub fn sample(&mut self, boards: &[Board], recorder: &mut Recorder) -> Vec<(u32, u32)> {
        self.hashes.retain(|number, _| boards.iter().any(|board| board.number == *number));
        self.overhead.clear();
        let code: Vec<_> = boards.iter().map(|board| LazyCell::new(|| code(board.process))).collect();
        // By hash: the live bytes, and one board with the start of a description.
        let mut totals = HashMap::<u64, (u64, usize, u64)>::new();
        for (which, board) in boards.iter().enumerate() {
            let Some(&[count, described]) = board.words(0, 2).as_deref() else { continue };
            let count = (count as usize).min(stacks::MAX_SITES);
            if count == stacks::MAX_SITES {
                recorder.note("A process had more call sites than can be followed, so later ones are missing.");
            }
            *self.overhead.entry(board.process).or_default() +=
                8 * (2 * count as u64 + described.min(stacks::WORDS as u64));
            let hashes = self.hashes.entry(board.number).or_default();
            let pairs = board.words(stacks::SITES, 2 * count).unwrap_or_default();
            for (index, &[live, start]) in pairs.as_chunks().0.iter().enumerate() {
                let hash = || Some(self.hashing.hash_one(read_stack(board, start, &code[which])?));
                let is_followed = (LEAST_BYTES..MOST_BYTES).contains(&live);
                if let Some(hash) = is_followed.then(|| hashes.get(&index).copied().or_else(hash)).flatten() {
                    hashes.insert(index, hash);
                    let (total, ..) = totals.entry(hash).or_insert((0, which, start));
                    *total = total.saturating_add(live);
                }
            }
        }

        let mut largest: Vec<_> = totals.into_iter().collect();
        largest.sort_unstable_by_key(|&(hash, (live, ..))| (Reverse(live), hash));
        let rows =
            largest.into_iter().take(MAX_SITES).enumerate().filter_map(|(place, (hash, (live, which, start)))| {
                if let Entry::Vacant(number) = self.numbers.entry(hash) {
                    // As the room for descriptions runs out, it is kept for ever larger sites.
                    let places = MAX_SITES as f64 * (1.0 - recorder.site_share()).max(0.0).powi(2);
                    ((place as f64) < places).then_some(())?;
                    number.insert(record(read_stack(&boards[which], start, &code[which])?, recorder));
                }
                Some((self.numbers[&hash], kib(live)))
            });
        let mut rows: Vec<_> = rows.collect();
        rows.sort_unstable();
        rows
    }
}
