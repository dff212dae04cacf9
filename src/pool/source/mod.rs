//! Where a pool's pages come from.

#[cfg(feature = "cuda")]
mod device;
#[cfg(feature = "cuda")]
mod fences;
#[cfg_attr(not(native), path = "portable.rs")]
mod host;
#[cfg(all(native, feature = "cuda"))]
mod pinned;
#[cfg(native)]
mod shared;

#[cfg(all(native, feature = "cuda"))]
pub use device::{DeviceWork, Quota};
pub(super) use host::HostSource;
#[cfg(all(native, feature = "cuda"))]
pub(super) use pinned::{PinnedSource, Segments, pinned_address};
#[cfg(native)]
pub(super) use shared::{Location, SharedFile, SharedSource};
#[cfg(feature = "cuda")]
pub(super) use {device::DeviceSource, fences::Fences};

use crate::error::Error;
use crate::os::Span;
use crate::watch::Origin;

/// The unit in which pages are moved, and in which their age is kept.
pub(super) const CHUNK: usize = crate::os::memory::HUGE_PAGE;

/// What it takes to get pages under a new buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Style {
    /// Idle chunks can be moved there, at little cost.
    #[cfg_attr(not(any(native, feature = "cuda")), allow(dead_code))]
    Movable,
    /// Pages stay where they are, and new ones are costly.
    Fixed,
    /// The same, and each commit makes a *segment* that is released only whole. No buffer may span two.
    #[cfg_attr(not(all(native, feature = "cuda")), allow(dead_code))]
    Segmented,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Traits {
    pub(super) style: Style,
    /// The least that can be committed or released.
    pub(super) page: usize,
    /// The least alignment of a buffer.
    pub(super) align: usize,
    /// How far the pool grows beyond its buffers' recent peak before it evicts idle pages: a share, plus bytes.
    pub(super) slack_percent: usize,
    pub(super) slack_bytes: usize,
}

impl Traits {
    /// Suits any SIMD register, and keeps neighbours off each other's cache lines.
    pub(super) const HOST_ALIGN: usize = 64;

    /// For host pages that cannot be moved. Replacing them is costly, so the pool keeps more of them.
    pub(super) fn of_fixed_pages(page: usize) -> Self {
        Self { style: Style::Fixed, page, align: Self::HOST_ALIGN, slack_percent: 38, slack_bytes: 4 << 20 }
    }

    pub(super) fn chunk(&self) -> usize {
        self.page.max(CHUNK)
    }
}

/// A commit that failed. None of its span is committed.
pub(super) struct Refusal {
    pub(super) error: Error,
    /// The span may no longer be the source's, and must never be used again.
    pub(super) is_lost: bool,
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self { error, is_lost: false }
    }
}

/// Dropping a source gives up its regions.
pub(super) trait Source: Send {
    fn traits(&self) -> Traits;

    /// The kind of memory, for a watcher.
    fn origin(&self) -> Origin {
        Origin::HostPool
    }

    /// Adds a region of `len` bytes, whole chunks, none of which is committed.
    fn reserve(&mut self, len: usize) -> Result<Span, Error>;

    /// Puts pages under `span`. `donors` are whole idle chunks that fit the whole chunks of `span`. Their pages may be
    /// used for the first of those, and are gone from them in any case.
    ///
    /// # Safety
    /// Rule 3 (free pages).
    unsafe fn commit(&mut self, span: Span, donors: &[Span]) -> Result<(), Refusal>;

    /// Whether the pages that a commit adds, apart from the donors', read as zeros.
    fn commits_zeros(&self) -> bool {
        false
    }

    /// False if a release would wait for a whole device, which [this thread must not](super::own_threads).
    fn may_release(&self) -> bool {
        true
    }

    /// Gives back committed pages, and returns whether they went. After a refusal the span is still committed and fit
    /// for use, and may also be committed again.
    ///
    /// # Safety
    /// Rule 3 (free pages).
    #[must_use]
    unsafe fn try_release(&mut self, span: Span) -> bool;
}
