//! Unnamed files whose pages stand in for anonymous memory. The kernel can write those to disk without swap.

mod children;
pub(crate) mod failure;
mod file;
mod folder;
pub(crate) mod pages;
mod trial;
pub(crate) mod waiters;

pub(crate) use children::Children;
pub(crate) use file::SpillFile;
pub(crate) use folder::{Folder, OVER_ITS_LIMIT, OVER_ITS_SHARE, Reason};
pub(crate) use pages::Traits;
pub(crate) use trial::try_folder;
