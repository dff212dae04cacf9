//! The rules and limits of a recording that the rest of the command relies on. No release has written past them, and within
//! them a report takes little time and memory.

use super::{Frame, MAX_PROCESSES, MAX_SITES, Peak, Place, Record, Recording};
use anyhow::{Result, ensure};

/// The kernel allows a command line 6 MiB, and an escape takes six bytes.
pub const MAX_FIRST_LINE: usize = 40 << 20;
const MAX_ARGUMENTS: usize = 1 << 20;
pub const MAX_LINE: usize = 4 << 20;
const MAX_FILE: usize = 256 << 20;
const MAX_LINES: usize = 1 << 20;
/// In one line. Each takes a hundred times its two bytes once it is read.
const MAX_OBJECTS: usize = 1 << 16;
const MAX_MS: u64 = 1 << 45;

/// The memory of all that stays once it is read, which frames do not.
const MAX_KEPT: usize = 128 << 20;
/// The same for the stacks that one report may show, each as often as it is named.
const MAX_SHOWN: usize = 96 << 20;
/// A report has the sites that grew, those of the peak, and those of its findings.
const SHOWN_SITES: usize = 3 * MAX_SITES;

const MAX_CALLS: usize = 128;
const MAX_PATH: usize = 4200;
const MAX_PLACE: usize = 16 << 10;
const MAX_SITE: usize = 64 << 10;
/// Of the line of a program, an owner, a note or a mark.
const MAX_REMARK: usize = 32 << 10;
const MAX_SEARCHES: usize = 1 << 14;
const MAX_NOTES: usize = 64;
const MAX_MARKS: usize = 1 << 16;
const MAX_CLASSES: usize = 1024;
const MAX_LIMITS: usize = 16;

/// What has been read so far.
#[derive(Default)]
pub struct Checks {
    bytes: usize,
    lines: usize,
    kept: usize,
    /// The memory of each place.
    places: Vec<usize>,
    /// By site: the memory of its frames, and of the names of its calls.
    stacks: Vec<[usize; 2]>,
}

fn at_most(what: &str, count: usize, most: usize) -> Result<()> {
    ensure!(count <= most, "{what} is {count}, and the limit is {most}");
    Ok(())
}

fn count(line: &[u8], byte: u8) -> usize {
    line.iter().filter(|&&found| found == byte).count()
}

/// Comes before it is parsed.
pub fn first_line(line: &[u8]) -> Result<()> {
    // A quote within a string follows a backslash, and no string begins after one.
    let quotes = line.array_windows().filter(|&&[before, byte]| byte == b'"' && before != b'\\').count();
    at_most("its number of arguments", quotes / 2, MAX_ARGUMENTS)
}

impl Checks {
    /// For each later line, before it is parsed.
    pub fn line(&mut self, line: &[u8]) -> Result<()> {
        (self.bytes, self.lines) = (self.bytes + line.len(), self.lines + 1);
        ensure!(line.len() <= MAX_LINE, "a line may have {MAX_LINE} bytes");
        ensure!(self.bytes <= MAX_FILE, "a recording may have {MAX_FILE} bytes");
        ensure!(self.lines <= MAX_LINES, "a recording may have {MAX_LINES} lines");
        ensure!(self.kept <= MAX_KEPT, "its descriptions may take {MAX_KEPT} bytes of memory");
        at_most("its number of objects and lists", count(line, b'{') + count(line, b'['), MAX_OBJECTS)
    }

    /// `len` is that of the record's line.
    pub fn record(&mut self, recording: &Recording, record: &Record, len: usize) -> Result<()> {
        let is_known = |number: u32, count: usize| (number as usize) < count;
        let check_sites = |rows: &[(u32, u32)]| {
            ensure!(rows.len() <= MAX_SITES, "it has too many rows");
            ensure!(rows.iter().all(|row| is_known(row.0, recording.sites.len())), "it names no site");
            Ok(())
        };
        let mut memory = len + size_of::<Record>();
        match record {
            Record::Frame(Frame { ms, processes, sites, limits, .. }) => {
                let earliest = recording.frames.last().map_or(0, |last| last.ms);
                ensure!((earliest..MAX_MS).contains(ms), "its time is out of order");
                ensure!(processes.len() <= MAX_PROCESSES && limits.len() <= MAX_LIMITS, "it has too many rows");
                ensure!(processes.iter().all(|row| is_known(row.1, recording.programs.len())), "it names no program");
                return check_sites(sites);
            }
            Record::Peak(Peak { sites, .. }) => return check_sites(sites),
            Record::Parts { parts, .. } => check_sites(parts)?,
            Record::Search(search) => {
                at_most("its length", len, MAX_SITE)?;
                at_most("the number of searches", recording.searches.len(), MAX_SEARCHES)?;
                search
                    .holders
                    .iter()
                    .map(|holder| &holder.sites)
                    .chain([&search.sites])
                    .try_for_each(|rows| check_sites(rows))?;
            }
            Record::Call(call) => ensure!(is_known(call.site, recording.sites.len()), "it names no site"),
            Record::Wait(wait) => {
                ensure!(is_known(wait.program, recording.programs.len()), "it names no program");
                ensure!(wait.site.is_none_or(|site| is_known(site, recording.sites.len())), "it names no site");
            }
            Record::Site(site) => {
                at_most("its number of calls", site.calls.len(), MAX_CALLS)?;
                at_most("its number of Python frames", site.python.len() + site.places.len(), MAX_CALLS)?;
                at_most("its length", len, MAX_SITE)?;
                ensure!(site.calls.iter().all(|call| is_known(call.0, recording.modules.len())), "it names no module");
                ensure!(site.places.iter().all(|&place| is_known(place, recording.places.len())), "it names no place");
                memory += site.python.len() * size_of::<Place>() + size_of_val(&site.calls[..]);
                let places: usize = site.places.iter().map(|&place| self.places[place as usize]).sum();
                let calls =
                    site.calls.iter().map(|call| size_of::<Place>() + recording.modules[call.0 as usize].path.len());
                self.stacks.push([memory + places, calls.sum()]);
            }
            Record::Names { site, frames } => {
                memory += size_of_val(&frames[..]);
                ensure!(is_known(*site, self.stacks.len()), "it names no site");
                self.stacks[*site as usize][1] = memory;
            }
            Record::Place(_) => {
                at_most("its length", len, MAX_PLACE)?;
                self.places.push(len + size_of::<Place>());
            }
            Record::Module(module) => at_most("the length of its path", module.path.len(), MAX_PATH)?,
            Record::Classes(classes) => at_most("its number of classes", classes.len(), MAX_CLASSES)?,
            Record::Program(_) | Record::Owner { .. } | Record::Note(_) | Record::Mark(_) => {
                at_most("its length", len, MAX_REMARK)?;
                at_most("the number of notes", recording.notes.len(), MAX_NOTES)?;
                at_most("the number of marks", recording.marks.len(), MAX_MARKS)?;
            }
            Record::NearLimit { .. } | Record::Exiting(_) | Record::End(_) => {}
        }
        self.kept += memory;
        Ok(())
    }

    /// For the whole recording. A few lines can name one large stack thousands of times.
    pub fn report_size(&self, recording: &Recording) -> Result<()> {
        let of_stack = |site: u32| self.stacks[site as usize].iter().sum::<usize>();
        let of_parts =
            |site| recording.parts.get(&site).map_or(0, |(_, parts)| parts.iter().map(|part| of_stack(part.0)).sum());
        let mut sizes: Vec<_> = (0..self.stacks.len() as u32).map(|site| of_stack(site) + of_parts(site)).collect();
        sizes.sort_unstable();
        at_most("the memory of its largest stacks", sizes.iter().rev().take(SHOWN_SITES).sum(), MAX_SHOWN)
    }
}
