//! The cycles that a program has marked, such as its epochs. Each one's floor is compared with the last one's.

use super::trend::{self, Point};
use crate::recording::{Frame, Mark};
use std::collections::BTreeMap;

const LEAST_CYCLES: usize = 3;
/// With more, each of the trend's own windows holds whole cycles anyway.
const MOST_CYCLES: usize = 24;
/// The time after the last mark is a cycle if it has this share of the others' length, and too long for one from the
/// second share on.
const LAST_CYCLE: [f64; 2] = [0.75, 1.5];

/// The default is none.
#[derive(Default)]
pub struct Cycles {
    pub name: String,
    /// In seconds: where each begins, and where the last ends.
    edges: Vec<f64>,
}

impl Cycles {
    /// The longest that one process has marked, over most of `frames` and up to their end.
    pub fn find(marks: &[Mark], frames: &[Frame]) -> Self {
        let (Some(start), Some(end)) = (frames.first(), frames.last()) else { return Self::default() };
        let mut series = BTreeMap::<_, Vec<_>>::new();
        for mark in marks.iter().filter(|mark| (start.ms..=end.ms).contains(&mark.ms)) {
            series.entry((mark.kind(), mark.pid)).or_default().push(mark.seconds());
        }
        let (start, end) = (start.seconds(), end.seconds());
        let candidates = series.into_iter().filter_map(|((name, _), mut edges)| {
            edges.sort_by(f64::total_cmp);
            edges.dedup();
            let (first, last) = (edges[0], edges[edges.len() - 1]);
            let rest = (end - last) / ((last - first) / (edges.len() - 1) as f64);
            edges.extend((rest >= LAST_CYCLE[0]).then_some(end));
            let is_whole = rest < LAST_CYCLE[1] && end - first >= 0.5 * (end - start);
            (is_whole && edges.len() > LEAST_CYCLES).then_some(Self { name, edges })
        });
        candidates.min_by_key(|cycles| cycles.edges.len()).unwrap_or_default()
    }

    /// The median length, in seconds.
    pub fn length(&self) -> Option<f64> {
        trend::median(self.edges.windows(2).map(|pair| pair[1] - pair[0]).collect())
    }

    /// [`trend::growth`], unless the cycles settle the matter.
    pub fn growth(&self, points: &[Point], least_rise: f64) -> Option<f64> {
        self.compare(points, least_rise).unwrap_or_else(|| trend::growth(points, least_rise))
    }

    fn compare(&self, points: &[Point], least_rise: f64) -> Option<Option<f64>> {
        let count = self.edges.len().checked_sub(1).filter(|&count| count <= MOST_CYCLES)?;
        let index = |time: f64| points.partition_point(|point| point.0 < time);
        let floor = |pair: &[f64]| Some((pair[0], trend::lowest(&points[index(pair[0])..index(pair[1])])?));
        // The first cycle warms up.
        let edges = &self.edges[usize::from(count > LEAST_CYCLES)..];
        let floors: Vec<_> = edges.windows(2).map(floor).collect::<Option<_>>()?;
        let (first, last) = (floors[0], floors[floors.len() - 1]);

        let rises: Vec<_> = floors.windows(2).map(|pair| pair[1].1 - pair[0].1).collect();
        let (early, late) = (&rises[..rises.len() / 2], &rises[rises.len().div_ceil(2)..]);
        let keeps_pace = late.iter().sum::<f64>() >= 0.7 * early.iter().sum::<f64>();
        let always_rises = rises.iter().all(|rise| *rise > 0.5 * (last.1 - first.1) / rises.len() as f64);
        if last.1 - first.1 >= least_rise && keeps_pace && always_rises {
            return Some(Some((last.1 - first.1) / (last.0 - first.0)));
        }
        let (before, since) = points.split_at(index(last.0));
        let is_level = last.1 - trend::lowest(&floors[(floors.len() - 1) / 2..])? < least_rise / 4.0;
        (is_level && trend::highest(since)? - trend::highest(before)? < least_rise).then_some(None)
    }
}
