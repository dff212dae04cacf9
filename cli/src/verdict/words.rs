//! Saying what a cause means, and what to do about it.

use super::Kind;
use super::causes::{Cause, Evidence};
use crate::recording::{Gauge, Header, Limit, Limiter, Owner, Place, Wait};
use bytesize::ByteSize;

pub fn size(bytes: f64) -> ByteSize {
    ByteSize(bytes as u64)
}

/// For each second, or for a longer time if that is less than a MiB.
pub fn speed(rate: f64) -> String {
    let units = [(1.0, "s"), (60.0, "min"), (3600.0, "h")];
    let (seconds, unit) = units.into_iter().find(|(seconds, _)| rate * seconds >= 1e6).unwrap_or(units[2]);
    format!("{}/{unit}", size(rate * seconds))
}

pub fn duration(seconds: f64) -> String {
    let units = [(86400.0, "days"), (3600.0, "h"), (60.0, "min"), (1.0, "s")];
    let (length, unit) = units.into_iter().find(|(length, _)| seconds >= 2.0 * length).unwrap_or(units[3]);
    format!("{:.*} {unit}", usize::from(seconds / length < 10.0), seconds / length)
}

pub fn limit(limit: Limit) -> String {
    let what = match limit.of {
        Limiter::Cgroup => "the cgroup's limit",
        Limiter::Machine => "the machine's memory",
        Limiter::Device => "the GPU's memory",
        Limiter::Stated => "the stated limit",
        Limiter::Disk => "the room on the spill folder's disk",
    };
    format!("{what} ({})", ByteSize(limit.bytes))
}

pub fn outlook(limit: Limit, seconds: f64) -> String {
    match seconds {
        ..0.05 => format!("The job has already used up {}.", self::limit(limit)),
        _ => format!("At this rate {} is used up in {}.", self::limit(limit), duration(seconds)),
    }
}

/// The file and the line, or else the address.
pub fn location(place: &Place) -> String {
    match (&place.file, place.line) {
        (Some(file), Some(line)) => format!("{file}:{line}"),
        (file, _) => place.address.as_ref().or(file.as_ref()).cloned().unwrap_or_default(),
    }
}

/// `name` is plural, and `place` as for [`summary`].
pub fn count_summary(name: &str, rate: f64, place: &str, count: u64) -> String {
    let (rate, unit) = if rate < 1.0 / 6.0 { (rate * 3600.0, "an hour") } else { (rate * 60.0, "a minute") };
    format!("The number of {name} grows by {rate:.1} {unit}{place}, to {count} so far.")
}

pub const SPIKE_ADVICE: &str = "The limit has to hold this peak, not the usual size. Do that step in smaller pieces, or \
                                free what it no longer needs before it starts.";

pub const WAIT_ADVICE: &str = "A pool serves again only when buffers are dropped. Drop each when it has been used, copy what \
                               has to stay, or raise the budget. A timeout turns the wait into an error.";

/// `process` owns the pool, and `line` is the one that waits.
pub fn wait_summary(wait: &Wait, process: &str, line: Option<&Place>, now_seconds: f64) -> String {
    let who = match (line, wait.requests) {
        (Some(line), 1) => format!("{} at {} has", line.function.as_deref().unwrap_or("?"), location(line)),
        (Some(line), count) => format!("{count} requests, likely from {}, have", location(line)),
        (None, 1) => "A request has".to_owned(),
        (None, count) => format!("{count} requests have"),
    };
    let (time, wanted) = (duration(now_seconds - wait.since_ms as f64 / 1000.0), ByteSize(wait.wanted_bytes));
    format!(
        "{who} waited {time} for {wanted} from a pool in {process}, whose budget of {} is full.",
        ByteSize(wait.budget_bytes)
    )
}

pub fn kind(term: Gauge, header: &Header) -> Kind {
    match term {
        Gauge::Stranded => Kind::Fragmentation,
        Gauge::CopyOnWrite => Kind::CopyOnWrite,
        Gauge::SharedMemory => Kind::SharedMemory,
        Gauge::FileCache => Kind::FileCache,
        Gauge::Device => Kind::Device,
        Gauge::Threads => Kind::Threads,
        // From outside, all anonymous memory looks alike.
        Gauge::OutsideHeap if !header.attached => Kind::OutsideHeap,
        _ => Kind::Leak,
    }
}

pub fn owner(owner: &Owner) -> &str {
    match owner {
        Owner::Python => "Python objects",
        Owner::Arrow => "Arrow's own allocator",
        Owner::Polars => "Polars' own allocator",
        Owner::ArrowOrPolars => "Arrow's or Polars' own allocator",
        Owner::Jvm => "the Java heap",
        Owner::OwnMalloc => "the program's own malloc, as it is not on millpond",
        Owner::Named(name) if name.contains("duckdb") => "DuckDB",
        Owner::Named(name) if name == "node" || name.starts_with("libnode") => "Node",
        Owner::Named(name) => name,
    }
}

/// How to bound the memory of an engine that maps its own.
pub fn own_setting(owner: &Owner) -> Option<&'static str> {
    Some(match (owner, self::owner(owner)) {
        (Owner::Arrow, _) => "With ARROW_DEFAULT_MEMORY_POOL=system, Arrow's buffers are on the heap.",
        (Owner::Polars, _) => "Polars works in pieces with collect(engine=\"streaming\") or sink_parquet.",
        (Owner::Jvm, _) => "Bound the Java heap with -Xmx.",
        (_, "DuckDB") => "DuckDB spills by itself below a limit of its own, as in SET memory_limit = '4GB'.",
        (_, "Node") => "Bound Node's heap with --max-old-space-size, in MiB.",
        _ => return None,
    })
}

/// `place` reads " in process 12 (python train.py)", or is empty.
pub fn summary(cause: &Cause, header: &Header, place: &str, owner: Option<&Owner>) -> String {
    let (subject, naming) = match cause.term {
        Gauge::Threads => return count_summary("threads", cause.rate.unwrap_or(0.0), place, cause.bytes),
        Gauge::Live if cause.evidence == Evidence::Line => ("Under the job's swings, some lines' live bytes grow", ""),
        Gauge::Live => ("Live heap bytes grow", ""),
        Gauge::Stranded => ("Free space stranded between small blocks grows", ""),
        Gauge::CopyOnWrite => ("Forked workers' copies of their parent's pages grow", ""),
        Gauge::SharedMemory => ("Shared memory grows", "One of the segments"),
        Gauge::FileCache => ("Resident pages of mapped files grow", "Mostly"),
        Gauge::Device => ("GPU memory grows", ""),
        _ if header.attached => ("Anonymous memory grows", ""),
        _ => ("Memory that never passed through malloc grows", "Likely owner"),
    };
    let bytes = ByteSize(cause.bytes);
    let count = if let Evidence::Workers(count) = cause.evidence { count } else { 0 };
    let what = match cause.rate {
        None => format!("Forked workers have copied {bytes} of their parent's pages{place}."),
        Some(0.0) => format!("Descriptors of shared segments pile up{place}."),
        Some(rate) if count > 0 => {
            let all = if count > 1 {
                format!(" So it was in {count} processes, each for as long as it lived.")
            } else {
                String::new()
            };
            format!("{subject} by {}{place}, to {bytes} at its end.{all}", speed(rate))
        }
        Some(rate) => format!("{subject} by {}{place}, to {bytes} so far.", speed(rate)),
    };
    match owner
        .map(self::owner)
        .or((cause.term == Gauge::OutsideHeap).then_some("direct calls to mmap, or thread stacks"))
    {
        Some(name) if !naming.is_empty() => format!("{what} {naming}: {name}."),
        _ => what,
    }
}

/// `line` is the one that explains most of the term, if any does.
pub fn advice(term: Gauge, header: &Header, owner: Option<&Owner>, line: Option<&Place>) -> &'static str {
    match (term, owner) {
        (Gauge::Live, _) if line.is_some_and(|line| line.address.is_none()) => {
            "What keeps this line's objects was not found in time. While the job runs, `millpond report --pid PID` \
             looks for it."
        }
        (Gauge::Live, _) if header.stacks => {
            "The program holds this memory, so no allocator can help. See what keeps the blocks from the growing \
             call sites."
        }
        (Gauge::Live, _) => {
            "The program holds this memory, so no allocator can help. Without --no-stacks, `millpond run` names the \
             code that allocates it."
        }
        (Gauge::Threads, _) => {
            "Each thread keeps its stack, and all that it refers to. Tell threads to end and join them, or reuse one \
             pool."
        }
        (Gauge::Stranded, _) => {
            "A few long-lived blocks pin the pages of many freed ones. Copy what is kept into one array, or \
             allocate it apart from the temporaries."
        }
        (Gauge::CopyOnWrite, _) => {
            "A write copies its page, and in Python a read writes a reference count. Wrap the data set's rows in \
             millpond.share(rows) before the workers start, or keep them in NumPy or Arrow arrays."
        }
        (Gauge::SharedMemory, _) => {
            "Close and unlink each segment. Copy what you keep of a worker's batch, since it pins the whole \
             segment."
        }
        (Gauge::FileCache, _) => {
            "This is no leak: the kernel drops these pages when memory runs short. To shrink the figure, unmap \
             files when done, or read them instead."
        }
        (Gauge::Device, _) => {
            "Look for tensors that are kept, such as a loss with its graph. If shapes change, try \
             PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
        }
        _ if header.attached => {
            "From outside, a leak looks like an allocator's hoard. Start the job with `millpond run` to \
             tell them apart."
        }
        (_, Some(Owner::Python)) if line.is_none() => {
            "With PYTHONMALLOC unset and a Python that has the GIL, `millpond run` puts these objects on the heap and \
             names the line that makes them."
        }
        (_, Some(Owner::Arrow | Owner::ArrowOrPolars)) => {
            "Look for tables that are kept, and for slices that pin a larger one."
        }
        (_, Some(Owner::Polars)) => "Look for frames that are kept, and for slices that pin a larger frame.",
        (_, Some(owner)) if own_setting(owner).is_some() => own_setting(owner).unwrap_or_default(),
        (_, Some(Owner::OwnMalloc)) => {
            "Link the program dynamically, and keep LD_PRELOAD in its environment, so that millpond can see into \
             its heap."
        }
        _ if line.is_some() => "Find what keeps the results of this line, which ran while the memory grew.",
        _ => {
            "millpond cannot see into this memory. Have its owner use malloc, or trace the calls with `strace -f \
             -k -e mmap`."
        }
    }
}
