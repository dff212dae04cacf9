//! Turning the addresses of call sites into functions, files and lines.

use crate::recording::{Module, Place, Record, Recording, authors};
use crate::report::Report;
use crate::sources;
use crate::verdict::lines;
use addr2line::Loader;
use memmap2::Mmap;
use object::{Object, ObjectSegment, ObjectSymbol, SymbolKind};
use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// The most stacks that one step names.
const MAX_STACKS: usize = 400;

/// The names that it takes to find the user's lines, which are those of stacks with no Python frames.
pub fn for_lines(recording: &Recording) -> Vec<Record> {
    resolve(recording, lines::candidates(recording).into_iter().filter(|&site| recording.python(site).is_empty()))
}

/// The names of the other stacks that the report shows, once the lines have theirs.
pub fn for_report(recording: &Recording) -> Vec<Record> {
    resolve(recording, Report::new(recording).stacks())
}

fn resolve(recording: &Recording, sites: impl Iterator<Item = u32>) -> Vec<Record> {
    let mut seen = BTreeSet::new();
    let is_new = |site: &u32| {
        !recording.names.contains_key(site) && !recording.sites[*site as usize].calls.is_empty() && seen.insert(*site)
    };
    let unnamed: Vec<_> = sites.filter(is_new).take(MAX_STACKS).collect();
    // Under Python code, a library's lines say little, and reading its debug information takes long.
    let runs_python = recording.sites.iter().any(|site| !site.places.is_empty());
    let calls = |site: u32| &recording.sites[site as usize].calls;
    let mut wanted = BTreeMap::<_, BTreeSet<_>>::new();
    for &(module, offset) in unnamed.iter().flat_map(|&site| calls(site)) {
        wanted.entry(module).or_default().insert(offset);
    }
    // One module at a time, since debug information is large.
    let (mut places, mut texts) = (HashMap::new(), HashMap::new());
    for (number, offsets) in wanted {
        let module = &recording.modules[number as usize];
        let mut found =
            look_up(module, &offsets, !(runs_python && authors::is_installed(&module.path))).unwrap_or_default();
        for offset in offsets {
            let mut frames = found.remove(&offset).unwrap_or_else(|| vec![Place::default()]);
            for place in &mut frames {
                place.address = Some(recording.address((number, offset)));
                let file = place.file.clone().filter(|_| authors::is_users(place));
                if let Some(text) =
                    file.and_then(|file| texts.entry(file).or_insert_with_key(|file| sources::read(file)).as_ref())
                {
                    sources::annotate(place, text);
                }
            }
            places.insert((number, offset), frames);
        }
    }
    let frames = |site| name_our_own(calls(site).iter().flat_map(|call| places[call].clone()).collect());
    unnamed.into_iter().map(|site| Record::Names { site, frames: frames(site) }).collect()
}

/// Line tables alone give functions no crate, and a path dependency's files look like the user's. Every sampled stack of a Rust
/// program passes through one of two files of ours, which tell where the others are.
fn name_our_own(mut frames: Vec<Place>) -> Vec<Place> {
    let folder_of = |place: &Place| {
        let file = place.file.as_deref()?;
        let folder = ["heap/process/global.rs", "sampling.rs"].iter().find_map(|ours| file.strip_suffix(ours))?;
        Some(folder.to_owned()).filter(|folder| folder.ends_with("src/"))
    };
    // The user may have a `src/sampling.rs` too, but ours has `note_buffer`.
    let is_entry = |place: &&Place| {
        place.file.as_ref().is_some_and(|file| file.ends_with("/global.rs"))
            || place.function.as_ref().is_some_and(|name| name.contains("note_buffer"))
    };
    if let Some(folder) = frames.iter().filter(is_entry).find_map(folder_of) {
        for place in frames.iter_mut().filter(|place| place.file.as_ref().is_some_and(|file| file.starts_with(&folder)))
        {
            let name = place.function.take().unwrap_or_default();
            (place.function, place.source) =
                (Some(if name.contains("millpond::") { name } else { format!("millpond::{name}") }), None);
        }
    }
    frames
}

fn map(path: &Path) -> Option<Mmap> {
    // SAFETY: it is a file of code that was run, and those are replaced, not rewritten.
    unsafe { Mmap::map(&File::open(path).ok()?) }.ok()
}

/// Where a distribution or `objcopy` has put the debug information of a stripped file.
fn debug_file(path: &Path, file: &object::File<'_>) -> Option<PathBuf> {
    let id: String =
        file.build_id().ok().flatten().unwrap_or_default().iter().map(|byte| format!("{byte:02x}")).collect();
    let by_id =
        id.split_at_checked(2).map(|(folder, name)| format!("/usr/lib/debug/.build-id/{folder}/{name}.debug").into());
    let link = file.gnu_debuglink().ok().flatten().and_then(|(name, _)| str::from_utf8(name).ok());
    let by_link =
        link.into_iter().flat_map(|name| [path.with_file_name(name), path.with_file_name(".debug").join(name)]);
    by_id.into_iter().chain(by_link).find(|candidate| candidate.is_file() && candidate != path)
}

/// For each offset, its inlined calls and then the function that they are in. `None` if the file has changed.
fn look_up(module: &Module, offsets: &BTreeSet<u64>, wants_lines: bool) -> Option<HashMap<u64, Vec<Place>>> {
    let path = Path::new(&module.path);
    let found = fs::metadata(path).ok()?;
    (found.is_file() && (found.size(), found.mtime()) == (module.bytes, module.modified)).then_some(())?;
    let bytes = map(path)?;
    let file = object::File::parse(&*bytes).ok()?;
    let address_of = |offset: u64| {
        file.segments().find_map(|segment| {
            let (start, len) = segment.file_range();
            segment.address().checked_add(offset.checked_sub(start).filter(|&within| within < len)?)
        })
    };
    let addresses: BTreeMap<_, _> = offsets.iter().filter_map(|&offset| Some((address_of(offset)?, offset))).collect();

    // By their sizes: in a stripped library the nearest exported symbol is often some other function.
    let mut symbols = HashMap::new();
    for symbol in file.symbols().chain(file.dynamic_symbols()).filter(|symbol| symbol.kind() == SymbolKind::Text) {
        for (&address, _) in addresses.range(symbol.address()..symbol.address().saturating_add(symbol.size())) {
            symbols.entry(address).or_insert(symbol.name().ok());
        }
    }
    let debug = if file.has_debug_symbols() { Some(path.to_owned()) } else { debug_file(path, &file) };
    let debug = debug.filter(|_| wants_lines).and_then(|path| Loader::new(path).ok());
    let places = addresses.into_iter().map(|(address, offset)| {
        let mut places = debug.as_ref().and_then(|debug| inlined(debug, address)).unwrap_or_default();
        let mut outermost = places.pop().unwrap_or_default();
        let symbol = symbols.get(&address).copied().flatten();
        outermost.function = outermost.function.or_else(|| Some(addr2line::demangle_auto(symbol?.into(), None).into()));
        places.push(outermost);
        (offset, places)
    });
    Some(places.collect())
}

fn inlined(debug: &Loader, address: u64) -> Option<Vec<Place>> {
    let (mut frames, mut places) = (debug.find_frames(address).ok()?, Vec::new());
    while let Ok(Some(frame)) = frames.next() {
        places.push(Place {
            function: frame.function.as_ref().and_then(|name| name.demangle().ok()).map(Cow::into_owned),
            file: frame.location.as_ref().and_then(|location| location.file).map(str::to_owned),
            line: frame.location.and_then(|location| location.line),
            ..Place::default()
        });
    }
    Some(places)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn our_own_source_is_never_the_users_line() {
        let line = |frames: &[(&str, &str)]| {
            let place = |&(function, file): &(&str, &str)| {
                let [function, file, address] = [function, file, "/job/app+0x10"].map(|text| Some(text.to_owned()));
                Place { function, file, address, line: Some(1), ..Place::default() }
            };
            name_our_own(frames.iter().map(place).collect())
                .into_iter()
                .find(authors::is_users)
                .and_then(|place| place.function)
        };
        let pool = [
            ("note_buffer<F>", "/m/src/sampling.rs"),
            ("take", "/m/src/pool/handle/mod.rs"),
            ("load", "/job/src/main.rs"),
        ];
        let heap = [("record", "/m/src/heap/process/sampled.rs"), ("alloc", "/m/src/heap/process/global.rs"), pool[2]];
        assert_eq!(
            [line(&pool), line(&heap), line(&[("load", "/job/src/sampling.rs")])],
            ["load"; 3].map(|name| Some(name.to_owned()))
        );
    }
}
