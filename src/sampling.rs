//! The calls by which [`Millpond`](crate::Millpond) and the pools reach the sampler, which is in the build of
//! `libmillpond.so` that `millpond run` preloads.

use crate::os;
use crate::sync::{Relaxed, plain::AtomicPtr};
use crate::watch::Origin;

/// What a sample stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Resource {
    /// A block of a heap, or of a pool of anonymous memory.
    Private,
    /// A buffer of a shared pool.
    Shared,
    /// A buffer on a GPU.
    Device,
    /// A running thread.
    Thread,
}

/// An allocation that the sampler has picked.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Pick {
    /// The bytes that it stands for.
    pub weight: u64,
    /// The sampler's own number for requests of this size.
    pub row: usize,
}

/// What the preloaded library exports as `millpond_sampler_2`. The number changes with this type.
#[repr(C)]
pub struct Sampler {
    /// Counts a request of so many bytes. The weight is 0 unless it is picked.
    pub pick: extern "C" fn(usize) -> Pick,
    /// Enters the block at an address under the caller's stack.
    pub record: extern "C" fn(usize, Pick, Resource),
    /// Removes the block at an address, if it was entered.
    pub forget: extern "C" fn(usize),
}

/// Null, or a static of a library that is never unloaded. It is set before any thread has a cache, and never again.
static SAMPLER: AtomicPtr<Sampler> = AtomicPtr::new(core::ptr::null_mut());

/// Looks for the sampler. Every call finds the same.
pub(crate) fn connect() {
    if crate::settings::is_watched() {
        SAMPLER.store(os::process::global_symbol(c"millpond_sampler_2").cast(), Relaxed);
    }
}

/// `None` unless this process runs under `millpond run` with sampling.
#[inline(always)]
pub(crate) fn sampler() -> Option<&'static Sampler> {
    // SAFETY: it is null or a static of this type, as its name promises.
    unsafe { SAMPLER.load(Relaxed).as_ref() }
}

impl Sampler {
    /// Counts a request, and returns it if it is picked.
    #[inline(always)]
    pub(crate) fn pick(&self, size: usize) -> Option<Pick> {
        Some((self.pick)(size)).filter(|pick| pick.weight > 0)
    }
}

/// Tells the sampler that the caller now holds a pool's buffer. `origin` gives `None` in a worker. Call it with no lock held.
#[inline(always)]
pub(crate) fn note_buffer(start: usize, len: usize, origin: impl FnOnce() -> Option<Origin>) {
    #[cold]
    #[inline(never)]
    fn note(sampler: &Sampler, start: usize, len: usize, origin: Origin) {
        let resource = match origin {
            Origin::Heap | Origin::HostPool => Resource::Private,
            Origin::SharedPool => Resource::Shared,
            Origin::DevicePool => Resource::Device,
        };
        if let Some(pick) = sampler.pick(len) {
            (sampler.record)(start, pick, resource);
        }
    }
    if let Some(sampler) = sampler() {
        note(sampler, start, len, origin().unwrap_or(Origin::SharedPool));
    }
}

/// Tells the sampler that the buffer is given up. Call it before another thread can take the same address.
#[inline(always)]
pub(crate) fn forget_buffer(start: usize) {
    if let Some(sampler) = sampler() {
        (sampler.forget)(start);
    }
}
