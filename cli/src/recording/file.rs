//! Reading a saved recording, and writing a whole one.

use super::checks::{self, Checks, MAX_FIRST_LINE, MAX_LINE};
use super::{FORMAT, Recording, VERSION};
use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use std::io::{BufRead, Read, Write};

/// What the first line has in every version.
#[derive(Deserialize)]
struct Label {
    format: String,
    version: u32,
}

pub fn read(mut file: impl BufRead) -> Result<Recording> {
    let mut line = Vec::new();
    let mut read_line = |line: &mut Vec<u8>, most: usize| {
        line.clear();
        file.by_ref().take(most as u64 + 1).read_until(b'\n', line)
    };
    ensure!(read_line(&mut line, MAX_FIRST_LINE)? > 0, "it is empty");
    let label = match serde_json::from_slice::<Label>(&line) {
        Ok(label) if label.format == FORMAT => label,
        Err(_) if line.len() > MAX_FIRST_LINE && line.starts_with(br#"{"f"#) => {
            bail!("its first line is over {MAX_FIRST_LINE} bytes long")
        }
        Err(error) if error.is_eof() && line.starts_with(br#"{"f"#) => bail!("it is cut off in its first line"),
        _ => bail!("it is not a millpond recording; `millpond run --record FILE` makes one"),
    };
    // Each version has only added kinds of line, and fields.
    let version = label.version;
    ensure!(
        (1..=VERSION).contains(&version),
        "it has format version {version}, and this millpond reads 1 to {VERSION}"
    );
    checks::first_line(&line).context("line 1 is damaged")?;
    let mut recording = Recording::new(serde_json::from_slice(&line).context("line 1 is damaged")?);

    let mut checks = Checks::default();
    for number in 2.. {
        read_line(&mut line, MAX_LINE)?;
        let damaged = || format!("line {number} is damaged");
        checks.line(&line).with_context(|| format!("it is too large, at line {number}"))?;
        match serde_json::from_slice(&line) {
            Err(_) if !line.ends_with(b"\n") => break,
            Err(_) if line.trim_ascii().is_empty() => {}
            parsed => {
                let record = parsed.with_context(damaged)?;
                checks.record(&recording, &record, line.len()).with_context(damaged)?;
                recording.apply(record);
            }
        }
    }
    checks.report_size(&recording).context("it is too large")?;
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
