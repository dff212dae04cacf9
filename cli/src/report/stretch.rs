//! What one stretch of a program's code has allocated, for the Python package's `track`.

use super::text;
use crate::recording::{Recording, Sought};
use crate::verdict::holders::{self, Held};
use crate::verdict::lines::{Line, Lines};
use serde::Serialize;

#[derive(Serialize)]
pub struct Usage {
    at_peak: Vec<Line>,
    kept: Vec<Line>,
    held_by: Vec<Held>,
    /// The same three as rows of text.
    text: [Vec<String>; 3],
}

impl Usage {
    /// The recording's peak is the stretch's, and its last search has what the stretch has kept.
    pub fn new(recording: &Recording) -> Self {
        let lines = Lines::new(recording);
        let in_rows = |rows: &[(u32, u32)]| lines.in_rows(rows, rows.iter().map(|row| u64::from(row.1) * 1024).sum());
        let at_peak = recording.peak.as_ref().map(|peak| in_rows(&peak.sites)).unwrap_or_default();
        let kept = recording.searches.last().map(|search| in_rows(&search.sites)).unwrap_or_default();
        let held_by = holders::of(recording, Sought::Growth);
        let rows = [
            text::line_rows("at the peak", &at_peak, "the peak", true),
            text::line_rows("kept from", &kept, "what was kept", true),
            text::held_rows(&held_by),
        ];
        let text = rows.map(|rows| text::aligned(rows).map(|line| crate::terminal::plain(&line)).collect());
        Self { at_peak, kept, held_by, text }
    }
}
