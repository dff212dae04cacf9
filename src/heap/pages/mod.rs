//! The page layer's work outside the locks. An arena decides what to take or release, and this has the backing do it.

mod arenas;
mod commit;
mod free;
mod place;
mod probe;
mod purge;

pub(super) use arenas::{ArenaChoice, Arenas};
pub(super) use commit::Growth;
pub(super) use place::Placed;
pub(super) use probe::looks_filled;
