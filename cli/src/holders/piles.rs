//! Where the targets pile up: the last object that most of their paths share.

use super::walk::{Hop, MAX_DEPTH};
use std::cmp::Reverse;
use std::collections::HashMap;

/// A pile lies further down while one child has more than this share of it.
const DOMINANT: f64 = 0.6;
/// A part is a pile of its own from this share of all targets, and from this many of them.
pub const LEAST_SHARE: f64 = 0.12;
const LEAST_TARGETS: usize = 3;
/// A chain repeats a pattern of at most this many hops, at least that many times.
const LONGEST_PERIOD: usize = 6;
const LEAST_REPEATS: usize = 4;

/// The path to one target.
#[derive(Clone, Copy)]
pub struct Hit<'a> {
    pub target: usize,
    pub weight: u64,
    /// Whether the block itself has most of the bytes that it stands for.
    pub is_whole: bool,
    pub hops: &'a [Hop],
}

pub struct Pile<'a> {
    pub hits: Vec<Hit<'a>>,
    /// How many hops they share. The last of those leads to the holder.
    pub depth: usize,
    /// For a chain, how many hops lead from one link to the next.
    pub period: Option<usize>,
}

/// What the objects on the paths are.
pub trait Shapes {
    /// The same for objects of one type.
    fn shape(&self, hop: Hop) -> u64;
    fn is_dict(&self, address: u64) -> bool;
    /// Whether its parts have names of their own, as an instance's do and a list's do not.
    fn has_fields(&self, address: u64) -> bool;
}

pub fn weight(hits: &[Hit]) -> u64 {
    hits.iter().map(|hit| hit.weight).sum()
}

/// The hits that go on after `depth` hops, by where they go next. The heaviest come first.
pub fn children<'a>(hits: &[Hit<'a>], depth: usize) -> Vec<Vec<Hit<'a>>> {
    let mut groups = HashMap::<u64, Vec<Hit>>::new();
    for hit in hits.iter().filter(|hit| hit.hops.len() > depth) {
        groups.entry(hit.hops[depth].address).or_default().push(*hit);
    }
    let mut groups: Vec<_> = groups.into_values().collect();
    groups.sort_by_key(|group| (Reverse(weight(group)), group[0].target));
    groups
}

/// If the object after `depth` hops begins a chain, the length of its pattern. Nested objects of one type are no chain, unless
/// targets hang off several of them or they are too many to follow.
fn chain_period(hits: &[Hit], depth: usize, shapes: &impl Shapes) -> Option<usize> {
    let longest = hits.iter().max_by_key(|hit| hit.hops.len())?.hops;
    let pattern: Vec<_> = longest.get(depth.checked_sub(1)?..)?.iter().map(|hop| shapes.shape(*hop)).collect();
    // A chain of instances passes through their dictionaries, but the one that holds its first link is no part of it.
    if shapes.is_dict(longest[depth - 1].address) && !shapes.is_dict(longest.get(depth)?.address) {
        return None;
    }
    let shared = |hit: &Hit| hit.hops.iter().zip(longest).take_while(|(a, b)| a.address == b.address).count();
    (1..=LONGEST_PERIOD).find(|&period| {
        let len = period + pattern.iter().zip(pattern.iter().skip(period)).take_while(|(a, b)| a == b).count();
        let mut branches: Vec<_> =
            hits.iter().map(|hit| (shared(hit) - depth) / period).filter(|&link| link < len / period).collect();
        branches.sort_unstable();
        branches.dedup();
        len >= LEAST_REPEATS * period && (branches.len() >= 3 || depth - 1 + len >= MAX_DEPTH)
    })
}

/// The piles of hits that share `depth` hops. `whole` is the weight of all targets.
pub fn find<'a>(hits: Vec<Hit<'a>>, depth: usize, whole: u64, shapes: &impl Shapes) -> Vec<Pile<'a>> {
    let (all, mut parts) = (weight(&hits) as f64, children(&hits, depth));
    let has_fields = depth > 0 && shapes.has_fields(hits[0].hops[depth - 1].address);
    // One or two samples in a collection say nothing against its other entries.
    let is_sure = |part: &[Hit]| part.len() >= LEAST_TARGETS || part.iter().all(|hit| hit.is_whole);
    let is_dominant =
        |part: &[Hit]| weight(part) as f64 > DOMINANT * all && (is_sure(part) || has_fields || depth == 0);
    let has_dominant = parts.first().is_some_and(|part| is_dominant(part));
    if let Some(period) = has_dominant.then(|| chain_period(&hits, depth, shapes)).flatten() {
        return vec![Pile { hits, depth, period: Some(period) }];
    }
    let is_large = |part: &[Hit]| weight(part) as f64 >= LEAST_SHARE * whole as f64;
    parts.retain(|part| is_dominant(part) || (has_fields && is_large(part) && part.len() >= LEAST_TARGETS));
    if parts.iter().map(|part| weight(part)).sum::<u64>() as f64 <= DOMINANT * all {
        return vec![Pile { hits, depth, period: None }];
    }
    parts.into_iter().flat_map(|part| find(part, depth + 1, whole, shapes)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// An address's thousands are its type. Those below 1000 are instances.
    struct ByThousands;

    impl Shapes for ByThousands {
        fn shape(&self, hop: Hop) -> u64 {
            hop.address / 1000
        }

        fn is_dict(&self, _: u64) -> bool {
            false
        }

        fn has_fields(&self, address: u64) -> bool {
            address < 1000
        }
    }

    /// The address of each holder, and whether it begins a chain.
    fn holders(paths: impl Iterator<Item = Vec<u64>>) -> Vec<(u64, bool)> {
        let paths: Vec<Vec<_>> =
            paths.map(|path| path.into_iter().map(|address| Hop { slot: 0, address, class: 0 }).collect()).collect();
        let hits =
            paths.iter().enumerate().map(|(target, hops)| Hit { target, weight: 1, is_whole: false, hops }).collect();
        let piles = find(hits, 0, paths.len() as u64, &ByThousands);
        piles.iter().map(|pile| (pile.hits[0].hops[pile.depth - 1].address, pile.period.is_some())).collect()
    }

    #[test]
    fn the_holder_is_where_paths_fan_out() {
        assert_eq!(holders((0..20).map(|item| vec![1, 2, 3, 4, 5, 1000, 2000 + item, 3000 + item])), [(1000, false)]);
        // Three large items of a list are no holders of their own, but two lists of an instance are.
        assert_eq!(holders((0..30).map(|item| vec![1, 1000, 2000 + item % 3, 3000 + item])), [(1000, false)]);
        assert_eq!(holders((0..30).map(|item| vec![1, 1000 + item % 2, 3000 + item])), [(1000, false), (1001, false)]);
    }

    #[test]
    fn a_chain_is_held_at_its_first_link() {
        let path = |links: u64| {
            [1, 2]
                .into_iter()
                .chain((0..links).flat_map(|link| [1000 + link, 2000 + link]))
                .take(MAX_DEPTH)
                .collect::<Vec<_>>()
        };
        assert_eq!(holders((1..12).map(|links| [path(links), vec![3000 + links]].concat())), [(1000, true)]);
        assert_eq!(holders((100..110).map(path)), [(1000, true)]);
    }
}
