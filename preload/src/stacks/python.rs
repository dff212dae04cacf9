//! The calling thread's Python frames.
//!
//! CPython's own calls for this allocate and need the GIL, so its structures are read directly. Every read goes
//! through the kernel, which makes a stale pointer or an unknown layout an error and not a crash.

use core::ffi::{CStr, c_char, c_int, c_void};
use core::fmt::Write;
use heap::__private::stacks::MAX_TEXT;
use std::sync::OnceLock;

const MAX_FRAMES: usize = 8;
const MAX_CHARACTERS: usize = 256;

/// Offsets in bytes, from CPython's headers.
#[derive(Clone, Copy)]
struct Layout {
    /// The pointers that lead from a thread state to its innermost frame.
    path: &'static [usize],
    /// In a frame. In 3.10 the instruction is an index, and later a pointer.
    previous: usize,
    code: usize,
    instruction: usize,
    /// In a code object, where the function's name follows the file's.
    file: usize,
    bytecode: Option<usize>,
    /// In a string: where the characters start if they are ASCII, and if they are not.
    characters: [usize; 2],
}

fn layout(minor_version: u32) -> Option<Layout> {
    let latest = Layout {
        path: &[72],
        previous: 8,
        code: 0,
        instruction: 56,
        file: 112,
        bytecode: Some(208),
        characters: [40, 56],
    };
    let characters = [48, 72];
    Some(match minor_version {
        ..10 => return None,
        10 => Layout { path: &[24], previous: 24, code: 32, instruction: 96, file: 104, bytecode: None, characters },
        11 => Layout { path: &[56, 8], previous: 48, code: 32, bytecode: Some(184), characters, ..latest },
        12 => Layout { path: &[56, 0], bytecode: Some(192), ..latest },
        13 => Layout { bytecode: Some(200), ..latest },
        _ => latest,
    })
}

struct Interpreter {
    layout: Layout,
    code_type: usize,
    thread_state: unsafe extern "C" fn() -> usize,
    is_initialised: unsafe extern "C" fn() -> c_int,
    line_at: unsafe extern "C" fn(usize, c_int) -> c_int,
}

static INTERPRETER: OnceLock<Interpreter> = OnceLock::new();

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = at_load;

extern "C" fn at_load() {
    match Interpreter::find() {
        Some(interpreter) => _ = INTERPRETER.set(interpreter),
        // SAFETY: the call has no preconditions. It clears the error that the search has left.
        None => _ = unsafe { libc::dlerror() },
    }
}

/// # Safety
/// `T` is as wide as a pointer, and is the type of the address of `name`.
unsafe fn symbol<T>(name: &CStr) -> Option<T> {
    // SAFETY: the name is a C string.
    let address = unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) };
    // SAFETY: the caller's promise.
    (!address.is_null()).then(|| unsafe { core::mem::transmute_copy(&address) })
}

impl Interpreter {
    fn find() -> Option<Self> {
        // SAFETY: that is its type. It may be called before the interpreter starts, and returns a C string.
        let version = unsafe { CStr::from_ptr(symbol::<extern "C" fn() -> *const c_char>(c"Py_GetVersion")?()) };
        let minor = version.to_str().ok()?.strip_prefix("3.")?.split('.').next()?.parse().ok()?;
        // SAFETY: the fields have the types of these symbols.
        unsafe {
            Some(Self {
                layout: layout(minor)?,
                code_type: symbol(c"PyCode_Type")?,
                thread_state: symbol(c"PyGILState_GetThisThreadState")?,
                is_initialised: symbol(c"Py_IsInitialized")?,
                line_at: symbol(c"PyCode_Addr2Line")?,
            })
        }
    }

    /// Writes the frame's line, function and file.
    fn describe(&self, Frame { code, instruction }: Frame, text: &mut Text) -> Option<()> {
        let header = Fields::read(code)?;
        (header.word(8) == self.code_type).then_some(())?;
        let offset = match self.layout.bytecode {
            // A frame that has yet to start points before its code.
            Some(start) => {
                instruction.checked_sub(code + start).filter(|offset| offset / 2 < header.word(16))? as c_int
            }
            None => (instruction as c_int).checked_mul(2)?,
        };
        // SAFETY: it is a code object, which a frame of this thread keeps alive, and the call only reads it.
        write!(text, "{}\0", unsafe { (self.line_at)(code, offset) }.max(0)).ok()?;
        [8, 0].into_iter().try_for_each(|field| self.copy_string(header.word(self.layout.file + field), text))
    }

    /// The end of a long string tells more than its start.
    fn copy_string(&self, string: usize, text: &mut Text) -> Option<()> {
        let header = Fields::read(string)?;
        let (len, state) = (header.word(16), header.word(32));
        let (width, is_compact, is_ascii) = (state >> 2 & 7, state & 0x20 != 0, state & 0x40 != 0);
        (is_compact && matches!(width, 1 | 2 | 4) && len < 1 << 20).then_some(())?;
        let skipped = len.saturating_sub(MAX_CHARACTERS);
        let mut room = [0; 4 * MAX_CHARACTERS];
        let room = &mut room[..(len - skipped) * width];
        let start = string + self.layout.characters[usize::from(!is_ascii)] + skipped * width;
        (read(start, room) == room.len()).then_some(())?;
        for unit in room.chunks(width) {
            let point = unit.iter().rev().fold(0, |point, &byte| point << 8 | u32::from(byte));
            text.write_char(char::from_u32(point).filter(|_| point != 0).unwrap_or(char::REPLACEMENT_CHARACTER))
                .ok()?;
        }
        text.write_char('\0').ok()
    }
}

/// Returns how many bytes could be read.
fn read(address: usize, room: &mut [u8]) -> usize {
    let local = libc::iovec { iov_base: room.as_mut_ptr().cast(), iov_len: room.len() };
    let remote = libc::iovec { iov_base: address as *mut c_void, ..local };
    // SAFETY: `room` is valid for writing, and the kernel checks the other address.
    unsafe { libc::process_vm_readv(libc::getpid(), &local, 1, &remote, 1, 0) }.max(0) as usize
}

/// The start of a structure.
struct Fields([u8; 128]);

impl Fields {
    fn read(address: usize) -> Option<Self> {
        let mut fields = Self([0; _]);
        (address != 0 && read(address, &mut fields.0) > 0).then_some(fields)
    }

    fn word(&self, offset: usize) -> usize {
        usize::from_ne_bytes(self.0.as_chunks().0[offset / 8])
    }
}

#[derive(Clone, Copy, Default, Hash)]
pub(super) struct Frame {
    code: usize,
    instruction: usize,
}

#[derive(Default, Hash)]
pub(super) struct Stack {
    len: usize,
    frames: [Frame; MAX_FRAMES],
}

impl Stack {
    pub(super) fn capture() -> Self {
        let mut stack = Self::default();
        INTERPRETER.get().and_then(|interpreter| stack.fill(interpreter));
        stack
    }

    fn fill(&mut self, Interpreter { layout, thread_state, is_initialised, .. }: &Interpreter) -> Option<()> {
        // SAFETY: neither call needs the GIL.
        let state = unsafe { (is_initialised() != 0).then(|| thread_state()) }?;
        let mut next = layout.path.iter().try_fold(state, |at, &offset| Some(Fields::read(at)?.word(offset)))?;
        for frame in &mut self.frames {
            let fields = Fields::read(next)?;
            let instruction = fields.word(layout.instruction);
            let instruction = if layout.bytecode.is_some() { instruction } else { instruction as u32 as usize };
            // From 3.14 the low bits of the reference are tags.
            *frame = Frame { code: fields.word(layout.code) & !3, instruction };
            self.len += 1;
            next = fields.word(layout.previous);
        }
        Some(())
    }

    /// The frames that are Python code, as many as fit. Call it before the allocation returns.
    #[inline(never)]
    pub(super) fn describe(&self) -> Text {
        let mut text = Text { bytes: [0; _], len: 0 };
        for &frame in &self.frames[..self.len] {
            let len = text.len;
            if INTERPRETER.get().and_then(|interpreter| interpreter.describe(frame, &mut text)).is_none() {
                text.len = len;
            }
        }
        text
    }
}

pub(super) struct Text {
    pub(super) bytes: [u8; MAX_TEXT],
    pub(super) len: usize,
}

impl Write for Text {
    fn write_str(&mut self, more: &str) -> core::fmt::Result {
        self.bytes.get_mut(self.len..self.len + more.len()).ok_or(core::fmt::Error)?.copy_from_slice(more.as_bytes());
        self.len += more.len();
        Ok(())
    }
}
