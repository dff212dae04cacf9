//! The text of the user's lines.

use crate::recording::{Place, authors};
use crate::secrets;
use std::fs;

const MAX_FILE_BYTES: u64 = 4 << 20;
const MAX_LINE_CHARS: usize = 160;

/// `None` for anything but an ordinary file of a likely size.
pub fn read(path: &str) -> Option<String> {
    fs::metadata(path).ok().filter(|file| file.is_file() && (1..=MAX_FILE_BYTES).contains(&file.len()))?;
    Some(String::from_utf8_lossy(&fs::read(path).ok()?).into_owned())
}

/// All source that is shown or stored passes through here.
fn shortened(line: &str) -> String {
    secrets::masked(line.trim()).chars().take(MAX_LINE_CHARS).collect()
}

/// Gives a place its line from `text`, which is its file's.
pub fn annotate(place: &mut Place, text: &str) {
    place.source = place.line.and_then(|line| text.lines().nth((line as usize).checked_sub(1)?)).map(shortened);
}

/// The same from its file, if it is the user's.
pub fn add_source(place: &mut Place) {
    if let Some(text) = place.file.as_deref().filter(|_| authors::is_users(place)).and_then(read) {
        annotate(place, &text);
    }
}
