//! One line on stderr, without allocating.

use core::fmt::{Arguments, Write};

struct Line {
    bytes: [u8; 512],
    len: usize,
}

impl Write for Line {
    /// Drops what does not fit, and keeps the last byte for the newline.
    fn write_str(&mut self, text: &str) -> core::fmt::Result {
        let count = text.len().min(self.bytes.len() - 1 - self.len);
        self.bytes[self.len..][..count].copy_from_slice(&text.as_bytes()[..count]);
        self.len += count;
        Ok(())
    }
}

pub(crate) fn report(message: Arguments<'_>) {
    let mut line = Line { bytes: [b'\n'; 512], len: 0 };
    let _ = write!(line, "millpond: {message}");
    let text = &line.bytes[..=line.len];
    // SAFETY: `text` is valid for reading its length.
    let _ = super::checked(|| unsafe { libc::syscall(libc::SYS_write, 2, text.as_ptr(), text.len()) } as isize);
}

/// Ends the process with `SIGABRT`.
#[cold]
pub fn fatal(message: Arguments<'_>) -> ! {
    report(message);
    std::process::abort()
}
