//! Finding CPython in a process that millpond has not started, from the symbols of its files.

use crate::kernel::images::Image;
use crate::kernel::maps;
use crate::kernel::tree::Tree;
use millpond_probe::cpython::Python;
use procfs::process::MMapPath;
use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::FileExt;

/// The runtime points to the interpreter among its first words, and that to a thread's state. Where differs between builds.
const RUNTIME_WORDS: usize = 256;
const INTERPRETER_WORDS: usize = 1024;
const MAX_THREADS: usize = 4096;

/// By process. `None` for one that has none, or that may not be read.
#[derive(Default)]
pub struct Interpreters(HashMap<i32, Option<Python>>);

fn words(memory: &File, address: u64, count: usize) -> Option<Vec<u64>> {
    let mut bytes = vec![[0; 8]; count];
    memory.read_exact_at(bytes.as_flattened_mut(), address).ok()?;
    Some(bytes.into_iter().map(u64::from_ne_bytes).collect())
}

/// A thread's state begins with its newer and its older neighbour, and its interpreter. The oldest is the main thread's.
fn main_thread(memory: &File, runtime: u64) -> Option<u64> {
    let pointers =
        |words: Vec<u64>| words.into_iter().filter(|word| (1 << 16..1 << 48).contains(word) && word.is_multiple_of(8));
    let newest = pointers(words(memory, runtime, RUNTIME_WORDS)?).find_map(|interpreter| {
        let fields = words(memory, interpreter, INTERPRETER_WORDS).or_else(|| words(memory, interpreter, 8))?;
        let is_newest =
            |&state: &u64| words(memory, state, 3).is_some_and(|first| first[0] == 0 && first[2] == interpreter);
        pointers(fields).filter(|&state| state != interpreter).find(is_newest)
    })?;
    let older = |&state: &u64| Some(words(memory, state, 2)?[1]).filter(|&older| older != 0);
    std::iter::successors(Some(newest), older).take(MAX_THREADS).last()
}

fn find(process: i32) -> Option<Python> {
    let (memory, mappings) = (File::open(format!("/proc/{process}/mem")).ok()?, maps::with_permission(process, 'r'));
    mappings.iter().filter(|map| map.offset == 0).find_map(|map| {
        let MMapPath::Path(path) = &map.pathname else { return None };
        // As in `python3.12` and `libpython3.13t.so.1.0`.
        let version = path.file_name()?.to_str()?.split_once("python3.")?.1.split('.').next()?;
        let image = Image::read(map)?;
        let (runtime, code_type) = (image.export("_PyRuntime")?, image.export("PyCode_Type")? as usize);
        let minor_version = version.trim_end_matches(char::is_alphabetic).parse().ok().filter(|&minor| minor >= 8)?;
        let main_thread = main_thread(&memory, runtime)? as usize;
        Some(Python { process, minor_version, is_free_threaded: version.ends_with('t'), code_type, main_thread })
    })
}

impl Interpreters {
    /// Those of the processes that have run for long enough to have started one.
    pub fn of(&mut self, tree: &Tree, is_ready: impl Fn(i32) -> bool) -> Vec<Python> {
        self.0.retain(|id, _| tree.members.get(id).is_some_and(|member| !member.is_new));
        let ready = tree.members.keys().filter(|&&id| is_ready(id));
        ready.filter_map(|&id| *self.0.entry(id).or_insert_with(|| find(id))).collect()
    }
}
