//! Reading the sampled stacks of one process from its board. Nothing there is trusted.

use super::boards::Board;
use super::code::CodeMap;
use crate::projects::Projects;
use crate::recording::{Memory, Module, Place, authors};
use millpond::__private::sampling::Resource;
use millpond_probe::board::{self, Row, Sampled, Slot};
use millpond_probe::cpython::{MAX_TEXT, Python};
use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::sync::Arc;

const MOST_BYTES: u64 = 1 << 48;
/// Native stacks are followed as one if they agree in this many calls, from the innermost in the user's own modules.
/// Which of those is the user's line is known only once they have names.
const COMPARED_CALLS: usize = 16;

/// The same in every process.
pub struct Stack {
    /// Hashes of all of it, and of what it shares with the other stacks of its line.
    pub id: u64,
    pub line: u64,
    pub memory: Memory,
    pub calls: Vec<(Arc<Module>, u64)>,
    pub python: Vec<Arc<Place>>,
    pub waiting: usize,
    /// Whether the line is importing a library.
    pub is_import: bool,
}

/// Stacks with their bytes.
pub type Holdings = Vec<(Arc<Stack>, u64)>;

pub struct Reader {
    pub board: Board,
    /// By row: its checksum, and its stack.
    stacks: Vec<Option<(u64, Arc<Stack>)>>,
    places: HashMap<u32, Arc<Place>>,
    peak: u64,
    /// The live bytes on the host.
    pub total: u64,
    /// The live bytes of its imports, and all that those have ever risen by. An import may free more than the next one takes.
    import_bytes: u64,
    pub imported: u64,
    pub python: Option<Python>,
    pub has_lost_samples: bool,
}

fn hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(value)
}

/// `text` is a function's name, a zero byte and a file's name.
pub fn python_place(line: u32, text: &str, projects: &mut Projects) -> Option<Arc<Place>> {
    let (function, file) = text.split_once('\0')?;
    let is_own = projects.has(file);
    let (function, file, line) = (Some(function.into()), Some(file.into()), Some(line).filter(|&line| line > 0));
    Some(Arc::new(Place { function, file, line, is_own, ..Place::default() }))
}

impl Stack {
    pub fn new(memory: Memory, calls: Vec<(Arc<Module>, u64)>, python: Vec<Arc<Place>>, waiting: usize) -> Self {
        let frames: Vec<_> = python.iter().map(|place| &**place).collect();
        let is_import = authors::is_import(&frames);
        let line = authors::python_line(&frames).map_or_else(
            || {
                let first = calls.iter().position(|call| !authors::is_installed(&call.0.path)).unwrap_or(0);
                hash((memory, &calls[first..calls.len().min(first + COMPARED_CALLS)]))
            },
            |index| hash((memory, is_import, &frames[index].file, frames[index].line)),
        );
        Self { id: hash((memory, &calls, &python)), line, memory, calls, python, waiting, is_import }
    }
}

impl Reader {
    pub fn new(board: Board) -> Self {
        Self {
            board,
            stacks: Vec::new(),
            places: HashMap::new(),
            peak: 0,
            total: 0,
            import_bytes: 0,
            imported: 0,
            python: None,
            has_lost_samples: false,
        }
    }

    /// Adds what is live to `now`. To `fullest` it adds the same, or what was live at a peak since the last call.
    pub fn read(
        &mut self,
        code: Option<&CodeMap>,
        projects: &mut Projects,
        now: &mut Holdings,
        fullest: &mut Holdings,
    ) -> Option<()> {
        let header = self.board.words(0, board::HEADER_WORDS)?;
        let count = (header[board::SITE_COUNT] as usize).min(board::MAX_SITES);
        let rows = self.board.words(board::HEADER_WORDS, board::ROW_WORDS * count)?;
        let has_new_peak = std::mem::replace(&mut self.peak, header[board::PEAK]) != self.peak;
        self.total = header[board::TOTAL].min(MOST_BYTES);
        self.python = Python::from_words(self.board.process, *header[board::PYTHON..].first_chunk()?);
        self.has_lost_samples = header[board::LOST] != 0;
        self.stacks.resize(count, None);
        let mut import_bytes = 0u64;
        for (index, row) in rows.as_chunks().0.iter().copied().map(Row::from_words).enumerate() {
            let highest = if has_new_peak { row.at_peak(self.peak) } else { row.live };
            let is_wanted = (1..MOST_BYTES).contains(&row.live.max(highest));
            let Some(stack) = is_wanted.then(|| self.stack(index, row.stack, code, projects)).flatten() else {
                continue;
            };
            import_bytes = import_bytes.saturating_add(if stack.is_import { row.live } else { 0 });
            now.extend((row.live > 0).then(|| (stack.clone(), row.live)));
            fullest.extend((highest > 0).then_some((stack, highest)));
        }
        let rise = import_bytes.saturating_sub(std::mem::replace(&mut self.import_bytes, import_bytes));
        self.imported = self.imported.saturating_add(rise);
        Some(())
    }

    /// The sampled blocks that are live, and with `wants_freed` also those that a tracked peak had. Each has its stack.
    pub fn blocks(
        &mut self,
        wants_freed: bool,
        code: Option<&CodeMap>,
        projects: &mut Projects,
    ) -> Option<Vec<(Sampled, Arc<Stack>)>> {
        let header = self.board.words(0, board::HEADER_WORDS)?;
        let count = |word: usize, most: usize| (header[word] as usize).min(most);
        let mut words =
            self.board.words(board::LIVE, board::SAMPLED_WORDS * count(board::LIVE_COUNT, board::MAX_LIVE))?;
        let freed = if wants_freed { count(board::FREED_COUNT, board::MAX_FREED) } else { 0 };
        words.extend(self.board.words(board::FREED, board::SAMPLED_WORDS * freed)?);
        let rows =
            self.board.words(board::HEADER_WORDS, board::ROW_WORDS * count(board::SITE_COUNT, board::MAX_SITES))?;
        let rows = rows.as_chunks().0;
        self.stacks.resize(rows.len(), None);
        let blocks = words.as_chunks().0.iter().copied().map(Sampled::from_words);
        let with_stack = |block: Sampled| {
            let row = Row::from_words(*rows.get(block.site as usize)?);
            Some((block, self.stack(block.site as usize, row.stack, code, projects)?))
        };
        Some(
            blocks
                .filter(|block| (1..MOST_BYTES).contains(&block.address) && block.weight < MOST_BYTES >> 4)
                .filter_map(with_stack)
                .collect(),
        )
    }

    fn stack(
        &mut self,
        index: usize,
        checksum: u64,
        code: Option<&CodeMap>,
        projects: &mut Projects,
    ) -> Option<Arc<Stack>> {
        if let Some((_, stack)) = self.stacks[index].as_ref().filter(|known| known.0 == checksum) {
            return Some(stack.clone());
        }
        let words = self.board.words(board::SLOTS + board::SLOT_WORDS * index, board::SLOT_WORDS)?;
        let slot = Slot::from_words(words.try_into().ok()?, checksum)?;
        // A return address is just after its call.
        let calls: Vec<_> =
            slot.addresses().iter().filter_map(|address| code?.locate(address.wrapping_sub(1))).collect();
        let is_final = calls.len() == slot.addresses().len() || code.is_some_and(|code| !code.is_stale);
        let python = slot.python().map(|number| self.place(number, projects)).collect::<Option<Vec<_>>>()?;
        let memory = match slot.resource() {
            Resource::Private => Memory::Heap,
            Resource::Shared => Memory::Shared,
            Resource::Device => Memory::Device,
            Resource::Thread => Memory::Threads,
        };
        let waiting = python.len().saturating_sub(slot.own_frames());
        let stack = Arc::new(Stack::new(memory, calls, python, waiting));
        self.stacks[index] = is_final.then(|| (checksum, stack.clone()));
        Some(stack)
    }

    fn place(&mut self, number: u32, projects: &mut Projects) -> Option<Arc<Place>> {
        if let Some(place) = self.places.get(&number) {
            return Some(place.clone());
        }
        let first = self.board.words(number as usize, 1)?[0];
        let len = (first as u32 as usize).min(MAX_TEXT);
        let words = self.board.words(number as usize + 1, len.div_ceil(8))?;
        let text: Vec<_> = words.into_iter().flat_map(u64::to_le_bytes).take(len).collect();
        let place = python_place((first >> 32) as u32, &String::from_utf8_lossy(&text), projects)?;
        Some(self.places.entry(number).or_insert(place).clone())
    }
}
