//! Unnamed files whose pages stand in for anonymous memory. The kernel can write those to disk without swap.

pub(crate) mod children;
mod file;
mod folder;

pub(crate) use file::{SpillFile, is_in_use, page_out, unmap_pages};
pub(crate) use folder::{Folder, Reason};
