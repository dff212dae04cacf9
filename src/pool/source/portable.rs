//! Private pages on systems other than Linux. They are never moved, and are whatever size the system makes them.

use super::{Refusal, Source, Traits};
use crate::error::{Error, ErrorKind};
use crate::os::{Span, memory};
use std::io;

pub(in crate::pool) struct HostSource {
    regions: Vec<Span>,
}

impl HostSource {
    pub(in crate::pool) fn new() -> Self {
        Self { regions: Vec::new() }
    }
}

fn no_memory(error: io::Error) -> Error {
    Error::new(ErrorKind::OutOfMemory, format_args!("cannot map memory: {error}"))
}

impl Source for HostSource {
    fn traits(&self) -> Traits {
        Traits::of_fixed_pages(memory::page_size())
    }

    fn reserve(&mut self, len: usize) -> Result<Span, Error> {
        memory::reserve(len).inspect(|&region| self.regions.push(region)).map_err(no_memory)
    }

    unsafe fn commit(&mut self, span: Span, _: &[Span]) -> Result<(), Refusal> {
        Ok(memory::commit(span).map_err(no_memory)?)
    }

    fn commits_zeros(&self) -> bool {
        true
    }

    unsafe fn try_release(&mut self, span: Span) -> bool {
        // SAFETY: the caller's promise.
        span.is_empty() || unsafe { memory::decommit(span) }
    }
}

impl Drop for HostSource {
    fn drop(&mut self) {
        // SAFETY: rule 2 (the engine outlives its blocks).
        self.regions.iter().for_each(|&region| _ = unsafe { memory::unmap(region) });
    }
}
