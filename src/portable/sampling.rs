//! `millpond run` is for Linux, so nothing samples a process on other systems.

use crate::watch::Origin;

#[inline(always)]
pub(crate) fn note_buffer(_start: usize, _len: usize, _origin: impl FnOnce() -> Option<Origin>) {}

#[inline(always)]
pub(crate) fn forget_buffer(_start: usize) {}
