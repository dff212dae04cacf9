//! The peak and the growth as whole stacks with their bytes, for flame graphs and for pprof.

use super::Report;
use crate::recording::{Place, Recording, authors};
use crate::verdict::lines::{self, Line};

/// Frames, innermost first, and their bytes.
pub type Sample = (Vec<Place>, u64);

/// Without allocators' own frames, and under Python without the interpreter's.
fn whole_stack(recording: &Recording, site: u32) -> Vec<Place> {
    let (mut native, python) = (lines::native_frames(recording, site), recording.python(site));
    let is_in_interpreter = |place: &Place| place.address.as_deref().is_some_and(authors::is_interpreter);
    native.retain(|place| !authors::is_plumbing(place) && (python.is_empty() || !is_in_interpreter(place)));
    // In a stripped library, a run of frames with no names says no more than one.
    let module = |place: &Place| {
        Some(place.address.as_ref()?.rsplit_once('+')?.0.to_owned()).filter(|_| place.function.is_none())
    };
    native.dedup_by(|a, b| module(a).is_some() && module(a) == module(b));
    native.into_iter().chain(python.into_iter().cloned()).collect()
}

fn samples(recording: &Recording, holders: &[Line]) -> Vec<Sample> {
    let mut samples = Vec::new();
    for holder in holders {
        let bytes = |share: f64| (share * holder.bytes as f64) as u64;
        let first = samples.len();
        samples.extend(holder.stacks.iter().map(|&(site, share)| (whole_stack(recording, site), bytes(share))));
        // The line's smaller stacks are not recorded, so their bytes end at the line.
        let is_below = |place: &&Place| {
            holder.line.as_ref().is_some_and(|line| (&line.file, line.line) != (&place.file, place.line))
        };
        let stem = samples[first].0.iter().skip_while(is_below).cloned().collect();
        samples.push((stem, bytes(1.0 - holder.stacks.iter().map(|stack| stack.1).sum::<f64>())));
    }
    samples.retain(|(frames, bytes)| !frames.is_empty() && *bytes >= 1024);
    samples
}

impl Report<'_> {
    pub fn peak_samples(&self) -> Vec<Sample> {
        samples(self.recording, self.at_peak())
    }

    pub fn growth_samples(&self) -> Vec<Sample> {
        samples(self.recording, &self.sites)
    }
}
