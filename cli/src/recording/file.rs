//! Reading a saved recording.

use super::{FORMAT, Frame, MAX_PROCESSES, MAX_SITES, Record, Recording, VERSION};
use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use std::io::{BufRead, Read};

/// The kernel allows a command line 6 MiB, and an escape takes six bytes.
const MAX_LINE: u64 = 40 << 20;
const MAX_MS: u64 = 1 << 45;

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
    // Each version has only added a kind of line.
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
            parsed => {
                let record = parsed.map_err(Into::into).and_then(|record| check(&recording, record));
                recording.apply(record.with_context(|| format!("line {number} is damaged"))?);
            }
        }
    }
    Ok(recording)
}

/// The rules that the rest of the command relies on.
fn check(recording: &Recording, record: Record) -> Result<Record> {
    let is_known = |number: u32, count: usize| (number as usize) < count;
    match &record {
        Record::Frame(Frame { ms, processes, sites, .. }) => {
            let earliest = recording.frames.last().map_or(0, |last| last.ms);
            ensure!((earliest..MAX_MS).contains(ms), "its time is out of order");
            ensure!(processes.len() <= MAX_PROCESSES && sites.len() <= MAX_SITES, "it has too many rows");
            ensure!(processes.iter().all(|row| is_known(row.1, recording.programs.len())), "it names no program");
            ensure!(sites.iter().all(|row| is_known(row.0, recording.sites.len())), "it names no site");
        }
        Record::Site(site) => {
            ensure!(site.calls.iter().all(|call| is_known(call.0, recording.modules.len())), "it names no module");
        }
        _ => {}
    }
    Ok(record)
}
