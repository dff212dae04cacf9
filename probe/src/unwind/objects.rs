//! Finding the loaded file that has an address, from the list that the loader keeps for debuggers.
//!
//! The list is read without the loader's lock, so it may be changing. That can only make a search fail.

use super::checked::Tables;

/// How many words of a `link_map` are searched for its program headers.
const MAX_LINK_WORDS: usize = 160;
const HEADER_WORDS: usize = size_of::<libc::Elf64_Phdr>() / size_of::<usize>();
const KEPT: usize = 32;

unsafe extern "C" {
    /// Its second word points to the first `link_map`, the program's.
    static _r_debug: [usize; 2];
}

/// A loaded file's segment of code.
#[derive(Clone, Copy)]
pub(super) struct Object {
    start: usize,
    end: usize,
    /// The address of its `.eh_frame_hdr`, or 0.
    pub(super) tables: usize,
}

/// Those that were found last. It is valid when zeroed.
pub(super) struct Objects {
    found: [Object; KEPT],
    next: usize,
}

impl Objects {
    pub(super) fn clear(&mut self) {
        self.found.iter_mut().for_each(|object| object.end = 0);
    }

    pub(super) fn find(&mut self, memory: &Tables, address: usize) -> Option<Object> {
        let known = self.found.iter().find(|object| (object.start..object.end).contains(&address));
        known.copied().or_else(|| {
            let object = search(memory, address)?;
            (self.found[self.next], self.next) = (object, (self.next + 1) % KEPT);
            Some(object)
        })
    }
}

fn search(memory: &Tables, address: usize) -> Option<Object> {
    let program = memory.word((&raw const _r_debug).addr() + size_of::<usize>())?;
    // A `link_map` begins with what is added to the file's addresses, its name, its dynamic section and the next one.
    let read = |link: usize| memory.words(link).map(|[bias, _, _, next]| (link, bias, next));
    let links = core::iter::successors(read(program), |&(_, _, next)| read(next));
    // The number of loads is bounded, but a circle within one window needs none.
    let below = links.take(1 << 16).filter(|&(_, bias, _)| bias <= address);
    let (link, bias, _) = below.max_by_key(|&(_, bias, _)| bias)?;

    let [headers, _, count] = memory.words(link.checked_add(headers_offset(memory, program)?)?)?;
    let (mut code, mut tables) = (None, 0);
    for index in 0..usize::from(count as u16) {
        let [kind, _, start, _, _, len, _] =
            memory.words::<HEADER_WORDS>(headers.checked_add(8 * HEADER_WORDS * index)?)?;
        let (start, is_code) = (bias.wrapping_add(start), (kind >> 32) as u32 & libc::PF_X != 0);
        match kind as u32 {
            libc::PT_LOAD if is_code && address.wrapping_sub(start) < len => {
                code = Some((start, start.checked_add(len)?))
            }
            libc::PT_GNU_EH_FRAME => tables = start,
            _ => {}
        }
    }
    code.map(|(start, end)| Object { start, end, tables })
}

/// Where a `link_map` has its program headers' address, its entry point and the number of headers. That differs between
/// releases of glibc, so it is found in the program's, whose values the kernel has told us. A file's own header would not do:
/// `patchelf` moves the program headers of the libraries in wheels.
fn headers_offset(memory: &Tables, program: usize) -> Option<usize> {
    // SAFETY: the call has no preconditions.
    let [headers, count] = [libc::AT_PHDR, libc::AT_PHNUM].map(|key| unsafe { libc::getauxval(key) } as usize);
    (0..MAX_LINK_WORDS).map(|word| 8 * word).find(|offset| {
        memory
            .words(program.wrapping_add(*offset))
            .is_some_and(|[found, _, number]| found == headers && number as u16 == count as u16)
    })
}
