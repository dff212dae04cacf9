//! The lines of a recording. `docs/recording.md` describes them, and every later release has to read them.

use super::gauges::{Gauge, Gauges};
use super::holders::Search;
use serde::{Deserialize, Serialize};

pub const FORMAT: &str = "millpond-recording";
pub const VERSION: u32 = 5;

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

/// Every other line. Programs, modules, places and sites are numbered from 0, in the order of their lines.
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
    /// A frame of Python code. This and the next three are from version 3.
    Place(Place),
    /// The largest of the stacks that a site stands for, each with its KiB, and the KiB of them all.
    Parts {
        site: u32,
        kib: u32,
        parts: Vec<(u32, u32)>,
    },
    /// The last counts.
    Peak(Peak),
    /// The job came close to this limit.
    NearLimit {
        ms: u64,
        limit: Limit,
    },
    /// When the first process's Python code had ended, and its interpreter began to free everything. The last counts, and null
    /// takes one back. This and the next three are from version 5.
    Exiting(Option<u64>),
    Search(Search),
    /// The last with one beginning counts.
    Call(LongCall),
    /// The last counts.
    Wait(Wait),
    End(End),
}

/// A time in which memory grew, and the main thread of the first process had the same Python stack at every sample.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct LongCall {
    pub from_ms: u64,
    /// `None` while it goes on.
    pub until_ms: Option<u64>,
    pub site: u32,
}

/// Requests that a pool's budget has kept waiting, while the pool served none.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Wait {
    pub since_ms: u64,
    pub pid: i32,
    pub program: u32,
    /// 0 once the wait is over.
    pub requests: u64,
    pub wanted_bytes: u64,
    pub budget_bytes: u64,
    /// The Python stack that most likely waits.
    pub site: Option<u32>,
}

/// The tree's highest resident size so far.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Peak {
    pub ms: u64,
    pub bytes: u64,
    /// As in a frame, with the KiB that were live then.
    pub sites: Vec<(u32, u32)>,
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
    /// The most library code that one process has loaded, and what Python's imports have allocated.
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
    /// By `--memory-limit`. This and the next are from version 4.
    Stated,
    /// The spill folder's. Only a job that may spill has it.
    Disk,
}

impl Limiter {
    /// Whether the kernel kills at it, and counts this command's memory too.
    pub fn is_kernels(self) -> bool {
        matches!(self, Self::Cgroup | Self::Machine)
    }

    pub fn is_host_memory(self) -> bool {
        !matches!(self, Self::Device | Self::Disk)
    }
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

/// A stack that allocates. Innermost frames come first. In frames and peaks it stands for all that share its line.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Site {
    /// A module's number, and the offset of a call in its file.
    pub calls: Vec<(u32, u64)>,
    /// The Python frames, up to version 2.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub python: Vec<Place>,
    /// The same from version 3, by their numbers.
    #[serde(default)]
    pub places: Vec<u32>,
    /// How many of the outer ones belong to a thread that waits for the one that allocates.
    #[serde(default)]
    pub waiting: usize,
    #[serde(default)]
    pub memory: Memory,
}

/// What a site holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Memory {
    /// Blocks of heaps and host pools.
    #[default]
    Heap,
    Shared,
    Device,
    /// Memory that grew outside the heap while the site ran.
    OutsideHeap,
    /// One KiB stands for each running thread.
    Threads,
}

impl Memory {
    pub fn is_on_host(self) -> bool {
        matches!(self, Self::Heap | Self::Shared | Self::OutsideHeap)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Place {
    pub function: Option<String>,
    pub file: Option<String>,
    pub line: Option<u32>,
    /// For native code: the path of its module, a plus sign, and the offset.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub address: Option<String>,
    /// For the user's code: the text of the line.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source: Option<String>,
    /// For Python code in an installed package that is the user's own.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_own: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Owner {
    Python,
    Arrow,
    Polars,
    /// Only in older recordings.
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
    /// The processes that the kernel killed for memory in the job's cgroup, and one more for a kill at the stated limit.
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

impl Exit {
    /// Also where a shell has passed it on as its status.
    pub fn is_by_sigkill(&self) -> bool {
        self.signal == Some(9) || self.code == Some(128 + 9)
    }
}
