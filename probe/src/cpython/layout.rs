//! Where each version of CPython keeps what a stack is read from.

/// Offsets in bytes, from CPython's headers. Those in objects are for a header of 16 bytes.
#[derive(Clone, Copy)]
#[expect(missing_docs)]
pub struct Layout {
    /// The pointers that lead from a thread state to its innermost frame.
    pub path: &'static [usize],
    /// In a frame. Up to 3.10 the instruction is an index, and later a pointer.
    pub previous: usize,
    pub code: usize,
    pub instruction: usize,
    /// In a code object, where the function's name follows the file's.
    pub first_line: usize,
    pub file: usize,
    pub line_table: usize,
    pub bytecode: usize,
    /// In a string: where the characters start if they are ASCII, and if they are not.
    pub characters: [usize; 2],
}

const LATEST: Layout = Layout {
    path: &[72],
    previous: 8,
    code: 0,
    instruction: 56,
    first_line: 68,
    file: 112,
    line_table: 136,
    bytecode: 208,
    characters: [40, 56],
};
pub(super) const OLDEST: Layout = Layout {
    path: &[24],
    previous: 24,
    code: 32,
    instruction: 104,
    first_line: 40,
    file: 104,
    line_table: 120,
    bytecode: 0,
    characters: [48, 72],
};

impl Layout {
    pub(super) fn of(minor_version: u32, is_free_threaded: bool) -> Self {
        let Layout { characters, code, .. } = OLDEST;
        match minor_version {
            ..10 => OLDEST,
            10 => Layout { instruction: 96, ..OLDEST },
            11 => Layout { path: &[56, 8], previous: 48, code, first_line: 72, bytecode: 184, characters, ..LATEST },
            12 => Layout { path: &[56, 0], bytecode: 192, ..LATEST },
            13 => Layout { bytecode: 200, ..LATEST },
            _ if is_free_threaded => Layout { bytecode: 216, ..LATEST },
            _ => LATEST,
        }
    }
}
