//! The command's own lines.

use std::fmt::Arguments;
use std::io::Write;

/// Writes a line on stderr, in one piece. A closed stderr is no reason to fail the user's program.
pub fn say(message: Arguments<'_>) {
    let _ = std::io::stderr().write_all(format!("millpond: {}\n", plain(&message.to_string())).as_bytes());
}

/// Escapes what would start a new line or steer a terminal.
fn plain(text: &str) -> String {
    text.chars().map(|one| if one.is_control() { one.escape_debug().to_string() } else { one.into() }).collect()
}

/// Writes a command's result on stdout.
pub fn print(lines: Vec<String>) {
    let _ = std::io::stdout().write_all(lines.iter().map(|line| plain(line) + "\n").collect::<String>().as_bytes());
}
