//! The lines of a recording that say what holds memory. They have names and types, and none of the job's data.

use serde::{Deserialize, Serialize};

/// The symbol of CPython's own state.
pub const INTERPRETER: &str = "_PyRuntime";

/// One walk of a process.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Search {
    /// When it began.
    pub ms: u64,
    pub pid: i32,
    pub sought: Sought,
    /// All that it looked for, and that by site in order of their numbers.
    pub kib: u32,
    pub sites: Vec<(u32, u32)>,
    /// The largest first.
    pub holders: Vec<Holder>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Sought {
    /// What lines that grow have allocated lately.
    Growth,
    /// The blocks of the largest lines.
    Largest,
    /// A parent's blocks that its forked workers have copied.
    Copies,
    /// Mappings of shared memory.
    Segments,
    /// The buffers of pools.
    Buffers,
}

/// Where a holder's path begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Hold {
    /// A module's global, or a class.
    Global,
    /// A variable of a function that has not returned.
    Local,
    /// A value that a statement of such a function is working on.
    Temporary,
    /// A native global.
    Symbol,
    /// A thread's native stack.
    Stack,
    /// Other memory outside the heap, such as thread-local variables or another allocator's.
    Mapping,
    /// Python objects that only keep each other.
    Cycle,
    Nothing,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Holder {
    pub by: Hold,
    /// Of the variable, or of the thread. It is empty if there is none.
    pub name: String,
    /// The variable's function, or the symbol's file.
    pub function: Option<String>,
    /// Whether the variable is in the user's Python code.
    pub is_own: bool,
    /// From the variable's value to where the memory piles up. For a cycle, once round it.
    pub path: Vec<Step>,
    /// From there to a typical block.
    pub entry: Vec<Step>,
    /// Whether the path ends at the first of many links.
    pub is_chain: bool,
    /// Whether it was seen to get longer.
    pub is_growing: bool,
    /// Whether it keeps the same blocks as the holder before it.
    pub is_also: bool,
    /// The bytes that a typical entry shows of a larger block, and that block's.
    pub view: Option<[u64; 2]>,
    /// Its part of the search's.
    pub kib: u32,
    pub sites: Vec<(u32, u32)>,
}

/// One object on a path.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Step {
    /// How Python code gets it from the one before, as in `.maps` or `[3]`. It is empty if that is not known.
    pub access: String,
    /// Empty for a native block with no virtual functions.
    pub class: String,
    pub length: Option<u64>,
    pub is_native: bool,
}

impl Holder {
    pub fn new(by: Hold) -> Self {
        let (name, function, path, entry, view, sites) = Default::default();
        Self {
            by,
            name,
            function,
            is_own: false,
            path,
            entry,
            is_chain: false,
            is_growing: false,
            is_also: false,
            view,
            kib: 0,
            sites,
        }
    }
}
