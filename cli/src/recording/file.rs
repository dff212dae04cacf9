//! Reading a saved recording, and writing a whole one.

use super::{FORMAT, Frame, MAX_PROCESSES, MAX_SITES, Peak, Record, Recording, VERSION};
use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use std::io::{BufRead, Read, Write};

/// The kernel allows a command line 6 MiB, and an escape takes six bytes.
const MAX_LINE: u64 = 40 << 20;
const MAX_MS: u64 = 1 << 45;
/// A report repeats what descriptions hold, so their sizes are limited. No release has written more.
const MAX_CALLS: usize = 128;
const MAX_PATH: usize = 4200;
const MAX_PLACE: usize = 16 << 10;
const MAX_SITE: usize = 64 << 10;
const MAX_NAMES: usize = 4 << 20;

/// What the first line has in every version.
#[derive(Deserialize)]
struct Label {
    format: String,
    version: u32,
}

pub fn read(mut file: impl BufRead) -> Result<Recording> {
    let mut line = Vec::new();
    let mut read_line = |line: &mut Vec<u8>| {
        line.clear();
        file.by_ref().take(MAX_LINE).read_until(b'\n', line)
    };
    ensure!(read_line(&mut line)? > 0, "it is empty");
    let label = match serde_json::from_slice::<Label>(&line) {
        Ok(label) if label.format == FORMAT => label,
        Err(error) if error.is_eof() && line.starts_with(br#"{"f"#) => bail!("it is cut off in its first line"),
        _ => bail!("it is not a millpond recording; `millpond run --record FILE` makes one"),
    };
    // Each version has only added kinds of line, and fields.
    let version = label.version;
    ensure!(
        (1..=VERSION).contains(&version),
        "it has format version {version}, and this millpond reads 1 to {VERSION}"
    );
    let mut recording = Recording::new(serde_json::from_slice(&line).context("line 1 is damaged")?);

    for number in 2.. {
        let len = read_line(&mut line)?;
        let is_last = !line.ends_with(b"\n") && (len as u64) < MAX_LINE;
        match serde_json::from_slice(&line) {
            Err(_) if is_last => break,
            Err(_) if line.trim_ascii().is_empty() => {}
            parsed => {
                let record = parsed.map_err(Into::into).and_then(|record| check(&recording, record, len));
                recording.apply(record.with_context(|| format!("line {number} is damaged"))?);
            }
        }
    }
    Ok(recording)
}

pub fn write(recording: Recording, mut file: impl Write) -> Result<()> {
    serde_json::to_writer(&mut file, &recording.header)?;
    for record in recording.into_records() {
        file.write_all(b"\n")?;
        serde_json::to_writer(&mut file, &record)?;
    }
    Ok(file.flush()?)
}

/// The rules that the rest of the command relies on. `len` is that of the record's line.
fn check(recording: &Recording, record: Record, len: usize) -> Result<Record> {
    let is_known = |number: u32, count: usize| (number as usize) < count;
    let check_sites = |rows: &[(u32, u32)]| {
        ensure!(rows.len() <= MAX_SITES, "it has too many rows");
        ensure!(rows.iter().all(|row| is_known(row.0, recording.sites.len())), "it names no site");
        Ok(())
    };
    let check_len = |what: &str, len: usize, most: usize| {
        ensure!(len <= most, "{what} is {len}, and the limit is {most}");
        Ok(())
    };
    match &record {
        Record::Frame(Frame { ms, processes, sites, .. }) => {
            let earliest = recording.frames.last().map_or(0, |last| last.ms);
            ensure!((earliest..MAX_MS).contains(ms), "its time is out of order");
            ensure!(processes.len() <= MAX_PROCESSES, "it has too many rows");
            ensure!(processes.iter().all(|row| is_known(row.1, recording.programs.len())), "it names no program");
            check_sites(sites)?;
        }
        Record::Site(site) => {
            check_len("its number of calls", site.calls.len(), MAX_CALLS)?;
            check_len("its number of Python frames", site.python.len() + site.places.len(), MAX_CALLS)?;
            check_len("its length", len, MAX_SITE)?;
            ensure!(site.calls.iter().all(|call| is_known(call.0, recording.modules.len())), "it names no module");
            ensure!(site.places.iter().all(|&place| is_known(place, recording.places.len())), "it names no place");
        }
        Record::Module(module) => check_len("the length of its path", module.path.len(), MAX_PATH)?,
        Record::Place(_) => check_len("its length", len, MAX_PLACE)?,
        Record::Names { .. } => check_len("its length", len, MAX_NAMES)?,
        Record::Parts { parts: sites, .. } | Record::Peak(Peak { sites, .. }) => check_sites(sites)?,
        _ => {}
    }
    Ok(record)
}
