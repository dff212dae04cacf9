//! What lets one case serve every source.

use millpond::{Buffer, Builder, Device, DeviceBuffer, Error, ErrorKind, Host, Memory, Pool};
use procfs::process::{FDTarget, Process};
use std::os::unix::fs::MetadataExt;
use std::pin::Pin;
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

pub const MIB: usize = 1 << 20;
pub const SKIPPED: i32 = 77;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Host,
    Shared,
    /// A shared pool, through the handle that a worker has.
    Worker,
    Pinned,
    SharedPinned,
    Device,
}

pub const ALL: &[Source] =
    &[Source::Host, Source::Shared, Source::Worker, Source::Pinned, Source::SharedPinned, Source::Device];
pub const ON_HOST: &[Source] = ALL.split_last().unwrap().1;

pub struct Case {
    pub name: &'static str,
    pub sources: &'static [Source],
    pub body: fn(Source),
}

/// Lists functions that take a `Source`: `name: sources`, or `name<_>` for one that suits every kind of memory.
macro_rules! cases {
    (@one $name:ident<_>) => {
        (
            $crate::support::ALL,
            |source| if source == Source::Device { $name::<millpond::Device>(source) } else { $name::<millpond::Host>(source) },
        )
    };
    (@one $name:ident: $sources:expr) => { ($sources, $name) };
    ($($name:ident $(<$any:tt>)? $(: $sources:expr)?,)*) => {
        pub const CASES: &[$crate::support::Case] = &[$({
            let (sources, body): (&[Source], fn(Source)) = cases!(@one $name $(<$any>)? $(: $sources)?);
            $crate::support::Case { name: stringify!($name), sources, body }
        },)*];
    };
}
pub(crate) use cases;

impl Source {
    pub fn needs_driver(self) -> bool {
        matches!(self, Self::Pinned | Self::SharedPinned | Self::Device)
    }

    pub fn is_pinned(self) -> bool {
        matches!(self, Self::Pinned | Self::SharedPinned)
    }

    /// The unit of its budget.
    pub fn page(self) -> usize {
        if self == Self::Device { 2 * MIB } else { procfs::page_size() as usize }
    }
}

/// A pool, with the owner that a worker needs.
pub struct Opened<M: Memory>(Pool<M>, #[allow(dead_code)] Option<Pool>);

impl<M: Memory> std::ops::Deref for Opened<M> {
    type Target = Pool<M>;

    fn deref(&self) -> &Pool<M> {
        &self.0
    }
}

pub trait Kind: Memory<Buffer: std::fmt::Debug> {
    fn open(source: Source, builder: Builder) -> Opened<Self>;
    fn write(buffer: &mut Self::Buffer, bytes: &[u8]);
    fn read(buffer: &Self::Buffer) -> Vec<u8>;
    /// Makes its pages resident.
    fn touch(_: &mut Self::Buffer) {}
    fn span(buffer: &Self::Buffer) -> std::ops::Range<usize>;

    fn with_budget(source: Source, budget: usize) -> Opened<Self> {
        Self::open(source, Pool::builder().budget(budget))
    }

    /// Takes a buffer, and writes all of it.
    fn filled(pool: &Pool<Self>, len: usize, seed: u64) -> Self::Buffer {
        let mut buffer = pool.take(len).unwrap();
        Self::write(&mut buffer, &pattern(len, seed));
        buffer
    }

    fn check(buffer: &Self::Buffer, seed: u64) {
        assert!(Self::read(buffer) == pattern(Self::span(buffer).len(), seed), "{buffer:?} has changed");
    }
}

impl Kind for Host {
    fn open(source: Source, builder: Builder) -> Opened<Self> {
        let pool = match source {
            Source::Host => builder.host(),
            Source::Shared | Source::Worker => builder.shared(),
            Source::Pinned => builder.pinned(0),
            Source::SharedPinned => builder.shared_pinned(0),
            Source::Device => unreachable!(),
        };
        match pool.unwrap() {
            owner if source == Source::Worker => Opened(Pool::connect(owner.address().unwrap()).unwrap(), Some(owner)),
            pool => Opened(pool, None),
        }
    }

    fn write(buffer: &mut Buffer, bytes: &[u8]) {
        buffer.copy_from_slice(bytes);
    }

    fn touch(buffer: &mut Buffer) {
        buffer.fill(1);
    }

    fn read(buffer: &Buffer) -> Vec<u8> {
        buffer.to_vec()
    }

    fn span(buffer: &Buffer) -> std::ops::Range<usize> {
        buffer.as_ptr().addr()..buffer.as_ptr_range().end.addr()
    }
}

impl Kind for Device {
    fn open(_: Source, builder: Builder) -> Opened<Self> {
        Opened(builder.device(0).unwrap(), None)
    }

    fn write(buffer: &mut DeviceBuffer, bytes: &[u8]) {
        buffer.stream().clone().memcpy_htod(bytes, buffer).unwrap();
    }

    fn read(buffer: &DeviceBuffer) -> Vec<u8> {
        buffer.stream().clone_dtoh(buffer).unwrap()
    }

    fn span(buffer: &DeviceBuffer) -> std::ops::Range<usize> {
        let start = cudarc::driver::DevicePtr::device_ptr(buffer, buffer.stream()).0 as usize;
        start..start + buffer.len()
    }
}

/// What the kernel or the driver counts for pools of this source, plus whatever else lies in the same memory.
pub fn resident(source: Source) -> usize {
    let process = Process::myself().unwrap();
    match source {
        Source::Host => process.smaps_rollup().unwrap().memory_map_rollup.0[0].extension.map["Anonymous"] as usize,
        Source::Device => {
            let (free, total) = cudarc::driver::CudaContext::new(0).unwrap().mem_get_info().unwrap();
            total - free
        }
        _ => {
            let is_pool = |target: &FDTarget| matches!(target, FDTarget::MemFD(name) if name.starts_with("millpond"));
            let file = process.fd().unwrap().flatten().find(|file| is_pool(&file.target));
            file.and_then(|file| std::fs::metadata(format!("/proc/self/fd/{}", file.fd)).ok())
                .map_or(0, |file| file.blocks() as usize * 512)
        }
    }
}

/// Bytes that depend on the seed and on the offset, so that a page in the wrong place shows.
pub fn pattern(len: usize, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// A length from 0 to `max`, with each order of magnitude as likely as the next.
pub fn any_len(random: &mut fastrand::Rng, max: usize) -> usize {
    (max as f64 + 1.0).powf(random.f64()) as usize - 1
}

#[track_caller]
pub fn eventually(what: &str, mut is_true: impl FnMut() -> bool) {
    let started = Instant::now();
    while !is_true() {
        assert!(started.elapsed() < Duration::from_secs(20), "it never came true that {what}");
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// A future that is polled again only after it has been woken, so that a lost wake-up fails the test.
pub struct Task<F> {
    future: Pin<Box<F>>,
    waker: Waker,
    wake_ups: mpsc::Receiver<()>,
}

struct WakeUps(mpsc::Sender<()>);

impl Wake for WakeUps {
    fn wake(self: Arc<Self>) {
        // The task may have ended.
        let _ = self.0.send(());
    }
}

impl<F: Future> Task<F> {
    fn new(future: F) -> Self {
        let (sender, wake_ups) = mpsc::channel();
        Self { future: Box::pin(future), waker: Arc::new(WakeUps(sender)).into(), wake_ups }
    }

    /// Polls `future` once, and checks that it has to wait.
    #[track_caller]
    pub fn pending(future: F) -> Self {
        let mut task = Self::new(future);
        assert!(task.poll().is_pending(), "the future is ready");
        task
    }

    pub fn run(future: F) -> F::Output {
        let mut task = Self::new(future);
        if let Poll::Ready(output) = task.poll() { output } else { task.finish() }
    }

    fn poll(&mut self) -> Poll<F::Output> {
        self.future.as_mut().poll(&mut Context::from_waker(&self.waker))
    }

    #[track_caller]
    pub fn finish(mut self) -> F::Output {
        loop {
            self.wake_ups.recv_timeout(Duration::from_secs(20)).expect("the task is woken");
            if let Poll::Ready(output) = self.poll() {
                return output;
            }
        }
    }
}

#[track_caller]
pub fn refusal<T: std::fmt::Debug>(result: Result<T, Error>, kind: ErrorKind) -> String {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
    error.to_string()
}

pub fn skip(why: &str) -> ! {
    eprintln!("{why}");
    std::process::exit(SKIPPED)
}
