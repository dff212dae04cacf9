//! Adding up the stacks of all processes by the user's line, and recording the largest.

use super::stacks::{Holdings, Stack};
use crate::recording::{MAX_SITES, Memory, Recorder, Site, kib};
use crate::sources::add_source;
use std::cmp::Reverse;
use std::collections::HashMap;

/// How many of a line's stacks are recorded, for the largest lines and for the others.
const PARTS: [usize; 2] = [32, 4];
const LARGEST_LINES: usize = 4;
/// The stacks of a smaller line are not recorded.
const LEAST_FOR_PARTS: u64 = 2 << 20;

#[derive(Default)]
pub struct Sites {
    /// The numbers of sites, by [`Stack::id`].
    stacks: HashMap<u64, u32>,
    /// By [`Stack::line`]: the site that stands for it, and its bytes when its parts were last recorded.
    lines: HashMap<u64, (u32, u64)>,
}

impl Sites {
    /// The largest lines, in order of their sites' numbers, with their KiB.
    pub fn rows(&mut self, holdings: &Holdings, recorder: &mut Recorder) -> Vec<(u32, u32)> {
        let mut lines = HashMap::<u64, (u64, &Stack)>::new();
        for (stack, bytes) in holdings {
            let (total, _) = lines.entry(stack.line).or_insert((0, stack));
            *total = total.saturating_add(*bytes);
        }
        // A thread costs about as much as a small sample does.
        let weight =
            |bytes: u64, stack: &Stack| bytes.saturating_mul(if stack.memory == Memory::Threads { 256 } else { 1 });
        let mut largest: Vec<_> = lines.into_values().collect();
        largest.sort_unstable_by_key(|&(bytes, stack)| (Reverse(weight(bytes, stack)), stack.line));
        let rows = largest.into_iter().take(MAX_SITES).enumerate().filter_map(|(rank, (bytes, stack))| {
            // As the room for descriptions runs out, it is kept for ever larger lines.
            let has_room = (rank as f64) < MAX_SITES as f64 * (1.0 - recorder.site_share()).max(0.0).powi(2);
            let known = self.lines.get(&stack.line).copied();
            let (site, mut parts_at) = known.or_else(|| has_room.then(|| (self.record(stack, recorder), 0)))?;
            if has_room && recorder.site_share() < 0.8 && bytes >= LEAST_FOR_PARTS.max(parts_at + parts_at / 2) {
                let parts = self.parts(stack.line, holdings, PARTS[usize::from(rank >= LARGEST_LINES)], recorder);
                recorder.parts(site, kib(bytes), parts);
                parts_at = bytes;
            }
            self.lines.insert(stack.line, (site, parts_at));
            Some((site, kib(bytes)))
        });
        let mut rows: Vec<_> = rows.collect();
        rows.sort_unstable();
        rows
    }

    /// The site that stands for a stack's line, if that has been recorded.
    pub fn of(&self, stack: &Stack) -> Option<u32> {
        self.lines.get(&stack.line).map(|line| line.0)
    }

    fn parts(&mut self, line: u64, holdings: &Holdings, most: usize, recorder: &mut Recorder) -> Vec<(u32, u32)> {
        let mut stacks = HashMap::<u64, (u64, &Stack)>::new();
        for (stack, bytes) in holdings.iter().filter(|(stack, _)| stack.line == line) {
            let (total, _) = stacks.entry(stack.id).or_insert((0, stack));
            *total = total.saturating_add(*bytes);
        }
        let mut largest: Vec<_> = stacks.into_values().collect();
        largest.sort_unstable_by_key(|&(bytes, stack)| (Reverse(bytes), stack.id));
        largest.into_iter().take(most).map(|(bytes, stack)| (self.record(stack, recorder), kib(bytes))).collect()
    }

    pub fn record(&mut self, stack: &Stack, recorder: &mut Recorder) -> u32 {
        *self.stacks.entry(stack.id).or_insert_with(|| {
            let calls =
                stack.calls.iter().map(|(module, offset)| (recorder.module((**module).clone()), *offset)).collect();
            let places = stack.python.iter().map(|place| recorder.place(place, add_source)).collect();
            recorder.site(Site { calls, python: Vec::new(), places, waiting: stack.waiting, memory: stack.memory })
        })
    }
}
