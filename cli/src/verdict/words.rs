//! Saying what a cause means, and what to do about it.

use super::Kind;
use super::causes::Cause;
use crate::recording::{Gauge, Header, Limit, Limiter, Owner};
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

pub fn outlook(limit: Limit, seconds: f64) -> String {
    let what = match limit.of {
        Limiter::Cgroup => "the cgroup's limit",
        Limiter::Machine => "the machine's memory",
        Limiter::Device => "the GPU's memory",
    };
    format!("At this rate {what} ({}) is used up in {}.", ByteSize(limit.bytes), duration(seconds))
}

pub fn kind(term: Gauge, header: &Header) -> Kind {
    match term {
        Gauge::Stranded => Kind::Fragmentation,
        Gauge::CopyOnWrite => Kind::CopyOnWrite,
        Gauge::SharedMemory => Kind::SharedMemory,
        Gauge::FileCache => Kind::FileCache,
        Gauge::Device => Kind::Device,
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
        Owner::Named(name) => name,
    }
}

/// `place` reads " in process 12 (python train.py)", or is empty.
pub fn summary(cause: &Cause, header: &Header, place: &str, owner: Option<&Owner>) -> String {
    let (subject, naming) = match cause.term {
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
    let what = match cause.rate {
        None => format!("Forked workers have copied {bytes} of their parent's pages{place}."),
        Some(0.0) => format!("Descriptors of shared segments pile up{place}."),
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

pub fn advice(term: Gauge, header: &Header, owner: Option<&Owner>) -> &'static str {
    match (term, owner) {
        (Gauge::Live, _) if header.stacks => {
            "The program holds this memory, so no allocator can help. See what keeps the blocks from the growing \
             call sites."
        }
        (Gauge::Live, _) => {
            "The program holds this memory, so no allocator can help. `millpond run --stacks` names the code that \
             allocates it."
        }
        (Gauge::Stranded, _) => {
            "A few long-lived blocks pin the pages of many freed ones. Copy what is kept into one array, or \
             allocate it apart from the temporaries."
        }
        (Gauge::CopyOnWrite, _) => {
            "A write copies its page, and in Python a read writes a reference count. Keep the dataset in NumPy or \
             Arrow arrays, not lists or dicts, and call gc.freeze() before forking."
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
            "From outside, a leak looks like an allocator's hoard. Start the job with `millpond run --stacks` to \
             tell them apart."
        }
        (_, Some(Owner::Python)) => "Run it with PYTHONMALLOC=malloc and --stacks to name the line that makes them.",
        (_, Some(Owner::Arrow | Owner::ArrowOrPolars)) => {
            "With ARROW_DEFAULT_MEMORY_POOL=system Arrow uses malloc, and --stacks can name the code. Otherwise \
             look for tables that are kept."
        }
        (_, Some(Owner::Polars)) => "Look for frames that are kept, and for slices that pin a larger frame.",
        (_, Some(Owner::OwnMalloc)) => {
            "Link the program dynamically, and keep LD_PRELOAD in its environment, so that millpond can see into \
             its heap."
        }
        _ => {
            "millpond cannot see into this memory. Have its owner use malloc, or trace the calls with `strace -f \
             -k -e mmap`."
        }
    }
}
