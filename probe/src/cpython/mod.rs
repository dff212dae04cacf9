//! Reading CPython's stacks, from inside `malloc` or from another process.
//!
//! CPython's own calls for this allocate and need the GIL, so its structures are read directly. Every read goes
//! through the kernel, which makes a stale pointer or an unknown layout an error and not a crash.

mod author;
mod layout;
mod line_table;

pub use author::Author;
pub use layout::Layout;

use core::fmt::Write;
use layout::OLDEST;

/// The most frames of one stack.
pub const MAX_FRAMES: usize = 64;
/// The longest text of a [`Description`], in bytes.
pub const MAX_TEXT: usize = 1024;
/// Past this many frames of libraries, the others are left out until the user's code is reached.
const INNER_FRAMES: usize = 24;
const MAX_DEPTH: usize = 4096;
/// How many threads are looked at for one that waits.
const MAX_THREADS: usize = 8;
/// How many of their frames are read, in all. Each of them gets at least [`MAX_FRAMES`].
const MAX_DEPTH_OF_OTHERS: usize = 1024;
/// How many frames' code objects are read with one system call.
const BATCH: usize = 32;
/// No page is smaller.
const PAGE: usize = 4096;

/// An interpreter in some process.
#[derive(Clone, Copy)]
pub struct Python {
    /// The id of the process, or of one of its threads.
    pub process: i32,
    /// The 11 of 3.11.
    pub minor_version: u32,
    /// Whether it was built without the GIL.
    pub is_free_threaded: bool,
    /// The address of `PyCode_Type`.
    pub code_type: usize,
    /// The address of the main thread's state, or 0.
    pub main_thread: usize,
}

/// A place in running code. A code object's address is soon reused, but seldom with the same file.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Frame {
    code: usize,
    instruction: usize,
    file: usize,
}

/// What a [`Frame`] stands for.
pub struct Description {
    /// From 1.
    pub line: u32,
    bytes: [u8; MAX_TEXT],
    len: usize,
}

/// Frames by the numbers that the reader has given them, innermost first.
pub struct Stack {
    frames: [u32; MAX_FRAMES],
    len: usize,
    /// How many are the thread's own. The rest are those of a thread that waits for it.
    pub own: usize,
    /// Who wrote the innermost frame, if any is the user's.
    leaf_of_user_code: Option<Author>,
}

impl Description {
    /// The function's name, a zero byte, and the file's name.
    pub fn text(&self) -> &str {
        str::from_utf8(&self.bytes[..self.len]).unwrap_or_default()
    }

    /// Who wrote it.
    pub fn author(&self) -> Author {
        Author::of(self.text().split_once('\0').unwrap_or_default().1)
    }
}

impl Write for Description {
    fn write_str(&mut self, more: &str) -> core::fmt::Result {
        self.bytes.get_mut(self.len..self.len + more.len()).ok_or(core::fmt::Error)?.copy_from_slice(more.as_bytes());
        self.len += more.len();
        Ok(())
    }
}

impl Stack {
    /// No frames.
    pub const EMPTY: Self = Self { frames: [0; MAX_FRAMES], len: 0, own: 0, leaf_of_user_code: None };

    /// Innermost first.
    pub fn frames(&self) -> &[u32] {
        &self.frames[..self.len]
    }
}

/// How many bytes could be read.
fn read_memory(process: i32, pieces: &[[usize; 2]], room: &mut [u8]) -> usize {
    crate::memory::read(process, pieces, room).unwrap_or(0)
}

/// The frames that one capture has named lately, so that a recursion costs little more than one turn of it.
struct RecentFrames([(Frame, Option<(u32, Author)>); Self::LEN]);

impl RecentFrames {
    const LEN: usize = 64;

    fn index(frame: Frame) -> usize {
        (frame.code ^ frame.instruction << 16).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (usize::BITS - Self::LEN.ilog2())
    }

    /// For a frame without its file.
    fn get(&self, frame: Frame) -> Option<Option<(u32, Author)>> {
        let (known, name) = self.0[Self::index(frame)];
        (known == frame).then_some(name)
    }
}

/// A copy of some of the process's memory.
struct Window<const LEN: usize> {
    bytes: [u8; LEN],
    start: usize,
    len: usize,
}

impl<const LEN: usize> Window<LEN> {
    const EMPTY: Self = Self { bytes: [0; LEN], start: 0, len: 0 };

    fn load(&mut self, process: i32, start: usize, len: usize) {
        (self.start, self.len) = (start, read_memory(process, &[[start, len]], &mut self.bytes[..len]));
    }

    fn word(&self, address: usize) -> Option<usize> {
        let bytes = self.bytes[..self.len].get(address.checked_sub(self.start)?..)?;
        Some(usize::from_ne_bytes(*bytes.first_chunk()?))
    }
}

impl Python {
    /// For the board's header.
    pub fn to_words(self) -> [u64; 3] {
        let version = u64::from(self.minor_version) << 1 | u64::from(self.is_free_threaded);
        [version, self.code_type as u64, self.main_thread as u64]
    }

    /// The reverse. `None` for a process that runs no Python.
    pub fn from_words(process: i32, [version, code_type, main_thread]: [u64; 3]) -> Option<Self> {
        let (minor_version, is_free_threaded) = ((version >> 1) as u32, version & 1 != 0);
        let (code_type, main_thread) = (code_type as usize, main_thread as usize);
        (main_thread != 0).then_some(Self { process, minor_version, is_free_threaded, code_type, main_thread })
    }

    /// Where its version keeps what a stack is read from.
    pub fn layout(&self) -> Layout {
        Layout::of(self.minor_version, self.is_free_threaded)
    }

    /// The address that the offsets of an object's fields count from. Without the GIL its header is longer.
    fn fields_of(&self, object: usize) -> usize {
        object.wrapping_add(if self.is_free_threaded { 16 } else { 0 })
    }

    /// The first words of a structure.
    fn read<const WORDS: usize>(&self, address: usize) -> Option<[usize; WORDS]> {
        let mut words = [[0; 8]; WORDS];
        let is_read = address != 0 && read_memory(self.process, &[[address, 8 * WORDS]], words.as_flattened_mut()) > 0;
        is_read.then(|| words.map(usize::from_ne_bytes))
    }

    fn word(&self, structure: usize, offset: usize) -> Option<usize> {
        Some(self.read::<1>(structure.checked_add(offset).filter(|_| structure != 0)?)?[0])
    }

    /// The frames of a thread, without their files. Each of CPython's own counts towards `most` too.
    fn frames(&self, thread: usize, most: usize) -> impl Iterator<Item = Frame> {
        let layout = self.layout();
        let mut next = layout.path.iter().try_fold(thread, |at, &offset| self.word(at, offset)).unwrap_or(0);
        let mut window = Window::<PAGE>::EMPTY;
        let step = move || {
            let end = next.checked_add(OLDEST.instruction + 8).filter(|_| next != 0)?;
            if window.word(next).and(window.word(end - 8)).is_none() {
                // From 3.11 a frame's callers lie just below it.
                let start = (next - next % PAGE).max(end.saturating_sub(window.bytes.len()));
                window.load(self.process, start, end - start);
            }
            let instruction = window.word(next + layout.instruction)?;
            let instruction = if layout.bytecode > 0 { instruction } else { instruction as u32 as usize };
            // From 3.14 the low bits of the reference are tags.
            let frame = Frame { code: window.word(next + layout.code)? & !3, instruction, file: 0 };
            next = window.word(next + layout.previous)?;
            Some(frame)
        };
        core::iter::from_fn(step).take(most).filter(|frame| frame.code != 0).fuse()
    }

    /// The names of some frames, in their order. One system call reads the files of those that are not recent.
    fn name_batch(
        &self,
        batch: &[Frame],
        recent: &mut RecentFrames,
        name: &mut impl FnMut(Frame) -> Option<(u32, Author)>,
    ) -> [Option<(u32, Author)>; BATCH] {
        let (mut names, mut missing, mut count) = ([None; BATCH], [0; BATCH], 0);
        for (index, &frame) in batch.iter().enumerate() {
            match recent.get(frame) {
                Some(known) => names[index] = known,
                None => (missing[count], count) = (index, count + 1),
            }
        }
        if count > 0 {
            let (file_offset, mut files) = (self.layout().file, [[0; 8]; BATCH]);
            let places = missing.map(|index| [self.fields_of(batch[index].code).wrapping_add(file_offset), 8]);
            read_memory(self.process, &places[..count], files.as_flattened_mut());
            for (&index, file) in missing[..count].iter().zip(files) {
                names[index] = name(Frame { file: usize::from_ne_bytes(file), ..batch[index] });
                recent.0[RecentFrames::index(batch[index])] = (batch[index], names[index]);
            }
        }
        names
    }

    fn stack_of(
        &self,
        thread: usize,
        depth_left: &mut usize,
        recent: &mut RecentFrames,
        name: &mut impl FnMut(Frame) -> Option<(u32, Author)>,
    ) -> Stack {
        let (mut stack, mut frames, mut leaf) = (Stack::EMPTY, self.frames(thread, MAX_FRAMES.max(*depth_left)), None);
        while stack.len < MAX_FRAMES || stack.leaf_of_user_code.is_none() {
            let mut batch = [Frame::default(); BATCH];
            let count = batch.iter_mut().zip(&mut frames).map(|(place, frame)| *place = frame).count();
            *depth_left = depth_left.saturating_sub(count);
            if count == 0 {
                break;
            }
            for (number, author) in self.name_batch(&batch[..count], recent, name).into_iter().flatten() {
                let leaf = *leaf.get_or_insert(author);
                if stack.leaf_of_user_code.is_none() && author == Author::User {
                    (stack.leaf_of_user_code, stack.len) = (Some(leaf), stack.len.min(INNER_FRAMES));
                } else if stack.leaf_of_user_code.is_none() && stack.len == MAX_FRAMES {
                    // The outermost frames are kept too: the program may be an installed package.
                    stack.frames.copy_within(INNER_FRAMES + 1.., INNER_FRAMES);
                    stack.len -= 1;
                }
                if stack.len < MAX_FRAMES {
                    stack.frames[stack.len] = number;
                    stack.len += 1;
                }
            }
        }
        Stack { own: stack.len, ..stack }
    }

    /// The stack of `thread`, the address of a thread state or 0. If none of that is the user's code, the stack of
    /// the thread that most likely waits for it follows. `name` numbers the frames.
    pub fn capture(&self, thread: usize, mut name: impl FnMut(Frame) -> Option<(u32, Author)>) -> Stack {
        let mut recent = RecentFrames([(Frame::default(), None); _]);
        let mut stack = self.stack_of(thread, &mut { MAX_DEPTH }, &mut recent, &mut name);
        if stack.leaf_of_user_code.is_some() || thread == self.main_thread {
            return stack;
        }
        // A thread state begins with a pointer to the next newer one. A thread that is inside a package is more likely
        // to have asked for the work than one in the standard library's `join` or `wait`.
        let threads = core::iter::successors(Some(self.main_thread), |&state| self.word(state, 0));
        let (mut waiting, mut depth_left) = (Stack::EMPTY, MAX_DEPTH_OF_OTHERS);
        for other in threads.take(MAX_THREADS).filter(|&other| other != thread) {
            let other = self.stack_of(other, &mut depth_left, &mut recent, &mut name);
            if other.leaf_of_user_code > waiting.leaf_of_user_code || stack.len + waiting.len == 0 {
                waiting = other;
            }
            if waiting.leaf_of_user_code == Some(Author::Package) {
                break;
            }
        }
        if waiting.len > 0 {
            stack.len = stack.len.min(INNER_FRAMES);
        }
        let count = waiting.len.min(MAX_FRAMES - stack.len);
        stack.frames[stack.len..][..count].copy_from_slice(&waiting.frames[..count]);
        Stack { len: stack.len + count, own: stack.len, ..stack }
    }

    /// `None` for a frame that is not Python code, or has yet to start.
    pub fn describe(&self, Frame { code, instruction, .. }: Frame) -> Option<Description> {
        let (layout, start) = (self.layout(), self.fields_of(code));
        let fields = self.read::<27>(start).filter(|fields| fields[1] == self.code_type)?;
        let offset_in = |bytecode: usize| instruction.checked_sub(bytecode).filter(|offset| offset / 2 < fields[2]);
        let offset = match self.minor_version {
            ..11 => usize::try_from(instruction as i32).ok()? << u32::from(self.minor_version == 10),
            // Without the GIL, each thread but the first runs a copy of the bytecode.
            14.. if self.is_free_threaded => self.read::<64>(fields[26])?.into_iter().skip(1).find_map(offset_in)?,
            _ => offset_in(start.wrapping_add(layout.bytecode))?,
        };
        let first_line = (fields[layout.first_line / 8] >> (8 * (layout.first_line % 8))) as i32;
        let distance = line_table::line_distance(self.minor_version, self.bytes(fields[layout.line_table / 8]), offset);
        let line = (i64::from(first_line) + distance).try_into().unwrap_or(0);
        let mut description = Description { line, bytes: [0; _], len: 0 };
        self.copy_string(fields[layout.file / 8 + 1], MAX_TEXT / 16, &mut description)?;
        description.write_char('\0').ok()?;
        self.copy_string(fields[layout.file / 8], MAX_TEXT / 2, &mut description)?;
        Some(description)
    }

    /// The contents of a `bytes` object.
    fn bytes(&self, object: usize) -> impl Iterator<Item = u8> {
        let start = self.fields_of(object);
        let len = self.word(start, 16).unwrap_or(0).min(1 << 20);
        let mut window = Window::<1024>::EMPTY;
        (0..len).map_while(move |index| {
            if index % window.bytes.len() == 0 {
                window.load(self.process, start.wrapping_add(32 + index), window.bytes.len().min(len - index));
            }
            window.bytes[..window.len].get(index % window.bytes.len()).copied()
        })
    }

    /// Copies the last `most` characters, since the end of a long path tells more than its start.
    fn copy_string(&self, string: usize, most: usize, text: &mut Description) -> Option<()> {
        let start = self.fields_of(string);
        let [_, _, len, _, state] = self.read(start)?;
        let state = state >> if self.is_free_threaded && self.minor_version >= 14 { 8 } else { 2 };
        let (width, is_compact, is_ascii) = (state & 7, state & 8 != 0, state & 16 != 0);
        (is_compact && matches!(width, 1 | 2 | 4) && len < 1 << 20).then_some(())?;
        let skipped = len.saturating_sub(most);
        let mut window = Window::<{ 2 * MAX_TEXT }>::EMPTY;
        let first = self.layout().characters[usize::from(!is_ascii)] + skipped * width;
        window.load(self.process, start.wrapping_add(first), (len - skipped) * width);
        window.bytes[..window.len].chunks(width).try_for_each(|unit| {
            let point = unit.iter().rev().fold(0, |point, &byte| point << 8 | u32::from(byte));
            text.write_char(char::from_u32(point).filter(|_| point != 0).unwrap_or(char::REPLACEMENT_CHARACTER)).ok()
        })
    }
}
