//! What a process is called in reports.

use crate::kernel::tree;
use crate::recording::Program;
use crate::secrets;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

const MAX_COMMAND_CHARS: usize = 200;

/// The program, and a hash that tells it from one with other arguments. `None` for a process that has no command line, as inside `exec` and `exit`.
pub fn read(id: i32, forked: bool, keeps_arguments: bool) -> Option<(Program, u64)> {
    // The rank comes first: if the command line is still there afterwards, so was the environment.
    let rank = tree::variable(id, "RANK").and_then(|rank| rank.parse().ok());
    let mut words = Some(tree::arguments(id)).filter(|words| words != &[""])?;
    let arguments = BuildHasherDefault::<DefaultHasher>::new().hash_one(&words[1..]);
    if !keeps_arguments {
        words = secrets::without_arguments(&words, id);
    }
    words[0] = words[0].rsplit('/').next().unwrap_or_default().to_owned();
    Some((Program { command: words.join(" ").chars().take(MAX_COMMAND_CHARS).collect(), forked, rank }, arguments))
}
