//! The pages of one memfd, of which each process maps each region once.

use super::{CHUNK, Refusal, Source, Traits};
use crate::error::{Error, ErrorKind};
use crate::os::{Descriptor, Span, memfd, memory};
use crate::settings;
use crate::sync::Mutex;
use crate::watch::Origin;
use std::sync::Arc;

/// Where a span lies, in terms that hold in every process: offsets in the file.
#[derive(Clone, Copy)]
pub(in crate::pool) struct Location {
    pub(in crate::pool) region: Span,
    pub(in crate::pool) span: Span,
}

struct Mapping {
    region: Span,
    addresses: Span,
    /// The end of the highest span that this process has asked for.
    visited_to: usize,
}

/// One process's view of the file.
pub(in crate::pool) struct SharedFile {
    pub(in crate::pool) descriptor: Descriptor,
    mappings: Mutex<Vec<Mapping>>,
}

impl SharedFile {
    pub(in crate::pool) fn new(descriptor: Descriptor) -> Self {
        Self { descriptor, mappings: Mutex::new(Vec::new()) }
    }

    /// The location of addresses that are mapped.
    pub(in crate::pool) fn locate(&self, span: Span) -> Location {
        let mappings = self.mappings.lock();
        let found = mappings.iter().find(|mapping| mapping.addresses.contains(span.start));
        let Mapping { region, addresses, .. } = *found.expect("the span is in a region");
        Location { region, span: Span::at(region.start + (span.start - addresses.start), span.len()) }
    }

    /// This process's addresses for a location. They stay mapped while `self` lives.
    pub(in crate::pool) fn map(&self, Location { region, span }: Location) -> Result<Span, Error> {
        let mut mappings = self.mappings.lock();
        let index = mappings.iter().position(|mapping| mapping.region == region).unwrap_or(mappings.len());
        if index == mappings.len() {
            let addresses = memfd::map(&self.descriptor, region).map_err(Error::system("map shared memory"))?;
            mappings.push(Mapping { region, addresses, visited_to: 0 });
        }
        let Mapping { addresses, visited_to, .. } = &mut mappings[index];
        let mapped = Span::at(addresses.start + (span.start - region.start), span.len());
        let unvisited = Span::between(mapped.start.max(*visited_to), mapped.end).inner(memory::page_size());
        *visited_to = mapped.end.max(*visited_to);
        drop(mappings);
        if !unvisited.is_empty() {
            memory::populate_shared(unvisited);
        }
        Ok(mapped)
    }
}

impl Drop for SharedFile {
    fn drop(&mut self) {
        // SAFETY: rule 2 (the engine outlives its blocks), and a worker's blocks hold its file.
        self.mappings.get_mut().iter().for_each(|mapping| _ = unsafe { memory::unmap(mapping.addresses) });
    }
}

pub(in crate::pool) struct SharedSource {
    pub(in crate::pool) file: Arc<SharedFile>,
    file_len: usize,
    has_huge_pages: bool,
}

impl SharedSource {
    pub(in crate::pool) fn new() -> Result<Self, Error> {
        let descriptor = memfd::create().map_err(Error::system("make shared memory"))?;
        let has_huge_pages = settings::huge_pages() && memory::has_huge_pages();
        Ok(Self { file: Arc::new(SharedFile::new(descriptor)), file_len: 0, has_huge_pages })
    }

    /// Most systems give a memfd no huge page unless it is asked for like this. They cost far less to make, to fill
    /// and to map in another process.
    fn try_huge_pages(&self, chunks: Span) {
        let first_page = |chunk| Span::at(self.file.locate(chunk).span.start, memory::page_size());
        let make = |chunk| memfd::allocate(&self.file.descriptor, first_page(chunk)).is_ok() && memory::collapse(chunk);
        let _ = self.has_huge_pages && chunks.pieces(CHUNK).all(make);
    }
}

impl Source for SharedSource {
    fn origin(&self) -> Origin {
        Origin::SharedPool
    }

    fn traits(&self) -> Traits {
        Traits::of_fixed_pages(memory::page_size())
    }

    fn reserve(&mut self, len: usize) -> Result<Span, Error> {
        // The kernel never refuses a memfd for its size. It does refuse a private mapping that could never fit.
        let trial = memory::map(0, len).ok_or(libc::ENOMEM).map_err(Error::system("map memory"))?;
        // SAFETY: nobody has seen the mapping.
        unsafe { memory::unmap(trial) };
        let region = Span::at(self.file_len, len);
        memfd::lengthen(&self.file.descriptor, region.end).map_err(|errno| match errno {
            libc::EFBIG => {
                let message = format_args!("shared memory needs a file of {} bytes, above `ulimit -f`", region.end);
                Error::new(ErrorKind::OutOfMemory, message)
            }
            _ => Error::system("lengthen shared memory")(errno),
        })?;
        self.file_len = region.end;
        let start = self.file.map(Location { region, span: Span::at(region.start, 0) })?.start;
        Ok(Span::at(start, len))
    }

    unsafe fn commit(&mut self, span: Span, _: &[Span]) -> Result<(), Refusal> {
        self.try_huge_pages(span.inner(CHUNK));
        if let Err(errno) = memfd::allocate(&self.file.descriptor, self.file.locate(span).span) {
            // SAFETY: the caller's promise.
            _ = unsafe { self.try_release(span) };
            return Err(Error::system("allocate shared memory")(errno).into());
        }
        memory::populate_shared(span);
        Ok(())
    }

    fn commits_zeros(&self) -> bool {
        true
    }

    unsafe fn try_release(&mut self, span: Span) -> bool {
        // SAFETY: the caller's promise. A block that another process holds is out.
        unsafe { memfd::punch(&self.file.descriptor, self.file.locate(span).span) }.is_ok()
    }
}
