//! The command's own lines, and noticing when an output does not take them.

use std::fmt::Arguments;
use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

static WRITES_BEGUN: AtomicUsize = AtomicUsize::new(0);
static WRITES_ENDED: AtomicUsize = AtomicUsize::new(0);
static IS_JOB_OVER: AtomicBool = AtomicBool::new(false);

/// For all that may block, as a pipe does that nobody reads.
pub fn write(mut output: impl Write, bytes: &[u8]) -> io::Result<()> {
    WRITES_BEGUN.fetch_add(1, Relaxed);
    let result = output.write_all(bytes).and_then(|()| output.flush());
    WRITES_ENDED.fetch_add(1, Relaxed);
    result
}

/// `None` unless a write is going on. The value changes when one ends.
pub fn pending_write() -> Option<usize> {
    Some(WRITES_ENDED.load(Relaxed)).filter(|&ended| ended < WRITES_BEGUN.load(Relaxed))
}

/// Writes a line on stderr, in one piece. A closed stderr is no reason to fail the user's program.
pub fn say(message: Arguments<'_>) {
    say_all(vec![message.to_string()]);
}

/// The same for several lines.
pub fn say_all(lines: Vec<String>) {
    let _ = write(
        io::stderr(),
        lines.iter().map(|line| format!("millpond: {}\n", plain(line))).collect::<String>().as_bytes(),
    );
}

/// Replaces the terminal's last line, cut at its width. The cursor goes back, so that other output takes its place.
pub fn show_in_place(line: &str) {
    let _ = write(io::stderr(), format!("\r\x1b[K\x1b[?7l{}\x1b[?7h\r", plain(line)).as_bytes());
}

/// [`say_all`], unless the job has ended meanwhile and its report has taken the warning's place.
pub fn warn(lines: Vec<String>) {
    if !IS_JOB_OVER.load(Relaxed) {
        say_all(lines);
    }
}

pub fn end_warnings() {
    IS_JOB_OVER.store(true, Relaxed);
}

/// Whether a character starts a new line, steers a terminal or turns the text around it.
pub fn is_control(one: char) -> bool {
    one.is_control() || matches!(one, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// With those characters escaped, for any of the user's text that is shown.
pub fn plain(text: &str) -> String {
    text.chars().map(|one| if is_control(one) { one.escape_debug().to_string() } else { one.into() }).collect()
}

/// Writes a command's result on stdout.
pub fn print(lines: Vec<String>) {
    let _ = write(io::stdout(), lines.iter().map(|line| plain(line) + "\n").collect::<String>().as_bytes());
}
