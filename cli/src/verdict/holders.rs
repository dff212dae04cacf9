//! Which of the recorded searches explains a finding.

use super::lines::Line;
use crate::recording::{Holder, Recording, Search, Sought};

/// A holder with a smaller share of a finding's lines is about something else.
const LEAST_SHARE: f64 = 0.1;

/// A holder, with its share of what was sought.
#[derive(Clone)]
pub struct Held {
    pub holder: Holder,
    pub share: f64,
}

/// `sites` are those that count, or `None` for all that was sought.
fn shares(search: &Search, sites: Option<&[u32]>) -> Vec<Held> {
    let kib = |all: u32, rows: &[(u32, u32)]| match sites {
        Some(sites) => rows.iter().filter(|row| sites.contains(&row.0)).map(|row| f64::from(row.1)).sum(),
        None => f64::from(all),
    };
    let whole = kib(search.kib, &search.sites).max(1.0);
    let held =
        |holder: &Holder| Held { share: (kib(holder.kib, &holder.sites) / whole).min(1.0), holder: holder.clone() };
    let mut all: Vec<_> = search.holders.iter().map(held).filter(|held| held.share >= LEAST_SHARE).collect();
    all.sort_by(|a, b| a.holder.is_also.cmp(&b.holder.is_also).then(b.share.total_cmp(&a.share)));
    all
}

/// The latest search that explains most of it, or else the one that explains most. A search can be cut short by the job's end.
fn best(
    recording: &Recording,
    sought: &[Sought],
    sites: Option<&[u32]>,
    covers: impl Fn(&Search) -> bool,
) -> Vec<Held> {
    let searches = recording.searches.iter().filter(|search| sought.contains(&search.sought) && covers(search));
    let explained = |all: &Vec<Held>| all.iter().map(|held| held.share).sum::<f64>().min(0.7);
    searches
        .map(|search| shares(search, sites))
        .max_by(|a, b| explained(a).total_cmp(&explained(b)))
        .unwrap_or_default()
}

/// What holds the blocks of these lines. The search has to have looked for the first of them.
pub fn of_lines(recording: &Recording, lines: &[Line]) -> Vec<Held> {
    let sites: Vec<_> = lines.iter().flat_map(|line| line.sites.iter().copied()).collect();
    let covers = |search: &Search| {
        lines.first().is_some_and(|first| search.sites.iter().any(|row| first.sites.contains(&row.0)))
    };
    best(recording, &[Sought::Growth, Sought::Largest], Some(&sites), covers)
}

pub fn of(recording: &Recording, sought: Sought) -> Vec<Held> {
    best(recording, &[sought], None, |_| true)
}
