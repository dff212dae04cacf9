//! The lines of a recording. `docs/recording.md` describes them, and every later release has to read them.

use super::gauges::{Gauge, Gauges};
use serde::{Deserialize, Serialize};

pub const FORMAT: &str = "millpond-recording";
pub const VERSION: u32 = 2;

/// The first line.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Header {
    pub format: String,
    pub version: u32,
    pub command: Vec<String>,
    /// Whether it comes from `millpond watch`, which has only the kernel's view.
    pub attached: bool,
    pub stacks: bool,
}

impl Header {
    pub fn new(command: Vec<String>, attached: bool, stacks: bool) -> Self {
        Self { format: FORMAT.to_owned(), version: VERSION, command, attached, stacks }
    }
}

/// Every other line. Programs, modules and sites are numbered from 0, in the order of their lines.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Record {
    Frame(Frame),
    Program(Program),
    Module(Module),
    Site(Site),
    /// What the addresses of a site stand for.
    Names {
        site: u32,
        frames: Vec<Place>,
    },
    /// Who is likely behind one of a program's terms.
    Owner {
        program: u32,
        term: Gauge,
        owner: Owner,
    },
    /// The size classes of the whole tree, when the most was stranded so far.
    Classes(Vec<Class>),
    /// Something that could not be seen.
    Note(String),
    /// From version 2.
    Mark(Mark),
    End(End),
}

/// A label that the program has put on the timeline. Marks are not in order of time.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mark {
    pub ms: u64,
    pub pid: i32,
    pub label: String,
}

impl Mark {
    pub fn seconds(&self) -> f64 {
        self.ms as f64 / 1000.0
    }

    /// The label with each number as `N`, which the marks of one cycle share.
    pub fn kind(&self) -> String {
        let runs = self.label.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
        runs.map(|run| if run[0].is_ascii_digit() { "N".into() } else { String::from_utf8_lossy(run) }).collect()
    }
}

/// One or more samples of the tree.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Frame {
    /// The time of the last.
    pub ms: u64,
    pub samples: u32,
    /// The tree's processor time so far.
    pub work_ms: u64,
    /// The most library code that one process has loaded.
    pub code_kib: u32,
    pub peak_kib: u32,
    pub mean: Gauges,
    pub low: Gauges,
    /// The largest that were there at the last sample, in order of their ids.
    pub processes: Vec<Row>,
    /// The numbers of the largest sites, in order, each with its least live KiB.
    pub sites: Vec<(u32, u32)>,
    pub limits: Vec<Limit>,
}

/// A process's id, its program's number, and the least of each gauge.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Row(pub i32, pub u32, pub Gauges);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Limit {
    pub of: Limiter,
    pub bytes: u64,
    /// Counts what the kernel can reclaim as free.
    pub free_bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Limiter {
    Cgroup,
    Machine,
    Device,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Program {
    pub command: String,
    pub forked: bool,
    /// In a distributed job.
    pub rank: Option<u32>,
}

/// A file of code. Its size and time tell whether the file at that path is still the same.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Module {
    pub path: String,
    pub bytes: u64,
    pub modified: i64,
}

/// A stack that allocates. Innermost frames come first.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Site {
    /// A module's number, and the offset of a call in its file.
    pub calls: Vec<(u32, u64)>,
    pub python: Vec<Place>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Place {
    pub function: Option<String>,
    pub file: Option<String>,
    pub line: Option<u32>,
    /// For native code: the path of its module, a plus sign, and the offset.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub address: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Owner {
    Python,
    Arrow,
    Polars,
    ArrowOrPolars,
    Jvm,
    /// The process is not on millpond.
    OwnMalloc,
    /// A library with an allocator of its own, a mapped file or a shared segment.
    Named(String),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Class {
    pub size: u64,
    pub live_bytes: u64,
    pub cached_bytes: u64,
    pub stranded_bytes: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct End {
    pub seconds: f64,
    /// Known for a program that millpond started.
    pub exit: Option<Exit>,
    /// The processes that the kernel killed for memory in the job's cgroup.
    pub oom_kills: u64,
    pub peak_bytes: u64,
    pub final_bytes: Option<u64>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Exit {
    pub code: Option<i32>,
    pub signal: Option<i32>,
    pub user_seconds: f64,
    pub system_seconds: f64,
}
