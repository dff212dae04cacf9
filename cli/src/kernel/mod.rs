//! What the kernel tells of a job's processes, for the governor and the observer alike.

// The layers, bottom up. Each imports only from those before it.
pub mod budget;
pub mod images;
pub mod listing;
pub mod maps;

pub mod tree;

pub mod segments;
