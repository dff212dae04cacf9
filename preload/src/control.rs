//! glibc's calls for tuning and inspecting the heap, and two for the Python package.

use crate::errno::fail;
use crate::tls::Tls;
use crate::{blocks, early};
use core::ffi::c_int;
use heap::__private::heap::{trim_if_worth_it, trim_with};
use heap::__private::layout::{STATS_WORDS, stats_to_words};
use heap::{PoolStats, Stats, Usage};
use std::io::Write;

/// Those of glibc's functions, each ended by a zero.
pub(crate) const NAMES: &str = "malloc_trim\0mallopt\0mallinfo\0mallinfo2\0malloc_stats\0malloc_info\0";

/// The heap's, with the process's first blocks.
fn stats() -> Stats {
    let (mut stats, [used, live]) = (heap::stats(), early::usage());
    for usage in [&mut stats.current, &mut stats.peak] {
        usage.committed += used;
        usage.live += live;
        usage.stranded += used - live;
    }
    stats
}

#[unsafe(no_mangle)]
extern "C" fn malloc_trim(_keep: usize) -> c_int {
    c_int::from(trim_if_worth_it::<Tls>() > 0)
}

/// Private to the Python package, which may be of another release: the number changes with the layout. False unless
/// `probe`, a block from `malloc`, is ours, as it is not behind another allocator in `LD_PRELOAD`.
#[unsafe(no_mangle)]
extern "C" fn millpond_counters_3(probe: *mut u8, words: &mut [u64; STATS_WORDS]) -> bool {
    let mut snapshot = PoolStats::default();
    snapshot.memory = stats();
    words.iter_mut().zip(stats_to_words(&snapshot)).for_each(|(word, value)| *word = value);
    blocks::owns(probe)
}

/// Private to the Python package.
#[unsafe(no_mangle)]
extern "C" fn millpond_trim_1() -> usize {
    trim_with::<Tls>()
}

/// Accepts every option and ignores it: they all tune glibc's own mechanisms.
#[unsafe(no_mangle)]
extern "C" fn mallopt(_option: c_int, _value: c_int) -> c_int {
    1
}

/// Fills `mallinfo` or `mallinfo2`. All blocks count as the arena's, and none as mapped on its own.
macro_rules! info {
    ($kind:ident, $convert:expr) => {{
        let Usage { committed, live, cached, idle, .. } = stats().current;
        let [arena, uordblks, fordblks, fsmblks, keepcost] =
            [committed, live, committed - live, cached, idle].map($convert);
        libc::$kind {
            arena,
            uordblks,
            fordblks,
            fsmblks,
            keepcost,
            ordblks: 0,
            smblks: 0,
            hblks: 0,
            hblkhd: 0,
            usmblks: 0,
        }
    }};
}

#[unsafe(no_mangle)]
extern "C" fn mallinfo2() -> libc::mallinfo2 {
    info!(mallinfo2, |bytes| bytes)
}

#[unsafe(no_mangle)]
extern "C" fn mallinfo() -> libc::mallinfo {
    info!(mallinfo, |bytes| c_int::try_from(bytes).unwrap_or(c_int::MAX))
}

/// Formats on the stack, since Rust's own allocator would be `malloc` and would change the figures.
fn with_text<T>(text: core::fmt::Arguments<'_>, consume: impl FnOnce(&[u8]) -> T) -> T {
    let mut buffer = std::io::Cursor::new([0; 1024]);
    let _ = buffer.write_fmt(text);
    consume(&buffer.get_ref()[..buffer.position() as usize])
}

#[unsafe(no_mangle)]
extern "C" fn malloc_stats() {
    // SAFETY: `text` is valid for reading its length.
    let write = |text: &[u8]| unsafe { libc::write(libc::STDERR_FILENO, text.as_ptr().cast(), text.len()) };
    with_text(format_args!("millpond:\n{}\n", stats()), write);
}

/// Writes the totals, with the element names of glibc's version 1.
#[unsafe(no_mangle)]
unsafe extern "C" fn malloc_info(options: c_int, stream: *mut libc::FILE) -> c_int {
    if options != 0 {
        fail(libc::EINVAL);
        return -1;
    }
    let stats = stats();
    let (Usage { committed, live, cached, .. }, peak) = (stats.current, stats.peak.committed);
    let rest = committed - live - cached;
    let text = format_args!(
        "<malloc version=\"1\">\n\
         <total type=\"fast\" count=\"0\" size=\"{cached}\"/>\n\
         <total type=\"rest\" count=\"0\" size=\"{rest}\"/>\n\
         <total type=\"mmap\" count=\"0\" size=\"0\"/>\n\
         <system type=\"current\" size=\"{committed}\"/>\n\
         <system type=\"max\" size=\"{peak}\"/>\n\
         </malloc>\n"
    );
    // SAFETY: the caller passes an open stream, and `text` is valid for reading its length.
    let written = with_text(text, |text| unsafe { libc::fwrite(text.as_ptr().cast(), text.len(), 1, stream) });
    written as c_int - 1
}
