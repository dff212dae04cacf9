//! The call sites whose live bytes grew.

use super::{span, trend};
use crate::recording::{Place, Recording};
use serde::Serialize;
use std::collections::BTreeSet;

const LEAST_GAIN: f64 = (1 << 20) as f64;
/// How many stacks get their addresses resolved, and how many sites are reported.
const CANDIDATES: usize = 64;
const REPORTED: usize = 10;
/// Stacks are one site if this many of their innermost calls agree.
const TELLING_CALLS: usize = 5;
/// Under Python code, the native frames further out are mostly the interpreter's.
const CALLS_UNDER_PYTHON: usize = 3;

/// How names start in the libraries that stand between a program and `malloc`.
const PLUMBING: &str = "std:: __gnu_cxx:: alloc:: core:: hashbrown:: __rust __rdl_ Py _Py strdup __strdup \
                        strndup __GI_ xmalloc xrealloc xcalloc g_malloc c10::alloc_cpu \
                        c10::DefaultCPUAllocator";
/// The same, for those that start a program or a thread.
const ROOTS: &str = "__libc_start _start start_thread clone __clone thread_start execute_native_thread_routine";

#[derive(Debug, Serialize)]
pub struct GrowingSite {
    pub bytes: u64,
    pub bytes_per_second: f64,
    /// Innermost first, here and in `python`.
    pub frames: Vec<Place>,
    pub python: Vec<Place>,
}

/// The numbers of the stacks that gained most, largest first, each with its bytes and its rate.
pub fn candidates(recording: &Recording) -> Vec<(u32, f64, f64)> {
    let frames = span::working(&recording.frames).unwrap_or(&recording.frames);
    let late = &frames[frames.len() * 3 / 4..];
    let numbers: BTreeSet<_> = late.iter().flat_map(|frame| &frame.sites).map(|row| row.0).collect();
    let gains = numbers.into_iter().filter_map(|site| {
        let whole = span::series(frames, |frame| u64::from(frame.site_kib(site)) * 1024);
        // What a program builds at its start is no growth.
        let points = trend::part(&whole, 0.12, 1.0);
        let gain = trend::sure_gain(points);
        (gain > 0.0).then(|| (site, gain, gain / trend::seconds(points)))
    });
    let mut gains: Vec<_> = gains.filter(|(_, _, rate)| rate.is_finite()).collect();
    gains.sort_by(|a, b| b.1.total_cmp(&a.1));
    gains.truncate(CANDIDATES);
    gains
}

fn is_plumbing(place: &Place) -> bool {
    // A C++ template's name starts with its return type, and a Rust trait method's with a bracket.
    let name = place.function.as_deref().unwrap_or_default();
    let name = name.split(['<', '(']).find(|part| !part.is_empty()).unwrap_or(name);
    let is_in_runtime = |file: &str| file.starts_with("/rustc/") || file.contains("/include/c++/");
    name.split(' ').any(|word| PLUMBING.split(' ').any(|start| word.starts_with(start)))
        || ROOTS
            .split(' ')
            .any(|root| name.strip_prefix(root).is_some_and(|rest| root.starts_with('_') || rest.len() < 2))
        || place.file.as_deref().is_some_and(is_in_runtime)
}

impl GrowingSite {
    /// The innermost native frames that say something about the program.
    pub fn telling(&self) -> impl Iterator<Item = &Place> {
        let has_names = self.frames.iter().any(|place| place.function.is_some() && !is_plumbing(place));
        let is_telling = move |place: &&Place| !is_plumbing(place) && (place.function.is_some() || !has_names);
        // A caller without a name still has an address to look up.
        let first = self.frames.iter().position(|place| !is_plumbing(place)).unwrap_or(0);
        let mut frames = self.frames[first..].iter();
        let count = if self.python.is_empty() { TELLING_CALLS } else { CALLS_UNDER_PYTHON };
        frames.next().into_iter().chain(frames.filter(is_telling)).take(count)
    }

    fn is_same(&self, other: &Self) -> bool {
        self.python.first() == other.python.first() && self.telling().eq(other.telling())
    }
}

/// The largest comes first, with the stack of its largest part.
pub fn growing(recording: &Recording) -> Vec<GrowingSite> {
    let mut sites = Vec::<GrowingSite>::new();
    for (number, bytes, bytes_per_second) in candidates(recording) {
        let frames = recording.names.get(&number).cloned().unwrap_or_default();
        let python = recording.sites[number as usize].python.clone();
        let site = GrowingSite { bytes: bytes as u64, bytes_per_second, frames, python };
        match sites.iter_mut().find(|known| known.is_same(&site)) {
            Some(known) => {
                known.bytes += site.bytes;
                known.bytes_per_second += bytes_per_second;
            }
            None => sites.push(site),
        }
    }
    sites.sort_by_key(|site| std::cmp::Reverse(site.bytes));
    let least = sites.first().map_or(0.0, |first| first.bytes as f64 / 50.0).max(LEAST_GAIN);
    sites.retain(|site| site.bytes as f64 >= least);
    sites.truncate(REPORTED);
    sites
}
