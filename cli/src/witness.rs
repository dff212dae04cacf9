//! Tells a signal for the whole process group from one for this command alone.
//!
//! The first kind, such as Ctrl-C or a scheduler's `killpg`, reaches the program by itself, and passing it on would
//! deliver it twice. Nothing in a signal says which kind it is. So one more process in the group blocks all signals,
//! and is asked whether it has this one too. It runs under another name, so that `pkill millpond` misses it.

use crate::signals::{self, Set};
use std::ffi::c_int;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

pub const NAME: &str = "signal-witness";
/// How long an answer is waited for, and how long the witness remembers a signal that nobody asks about.
const TIMEOUT: Duration = Duration::from_secs(2);

pub struct Witness {
    process: Child,
    line: UnixStream,
}

impl Witness {
    /// Call it with all signals blocked: the witness inherits the mask.
    pub fn start() -> io::Result<Self> {
        let (line, far_end) = UnixStream::pair()?;
        line.set_read_timeout(Some(TIMEOUT))?;
        far_end.set_read_timeout(Some(TIMEOUT))?;
        let mut command = Command::new("/proc/self/exe");
        command.arg0(NAME).env_clear().stdin(OwnedFd::from(far_end)).stdout(Stdio::null()).stderr(Stdio::null());
        Ok(Self { process: command.spawn()?, line })
    }

    /// After an error the answers may be out of step, so the witness is of no more use.
    pub fn saw(&mut self, signal: c_int) -> io::Result<bool> {
        // It may have been stopped with the group, and then not continued with it.
        signals::send(self.process.id(), if signal == libc::SIGCONT { signal } else { 0 });
        let mut byte = [signal as u8];
        self.line.write_all(&byte)?;
        self.line.read_exact(&mut byte)?;
        Ok(byte == [1] && signal != libc::SIGCONT)
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// The witness's own `main`. It ends when the command closes the line.
pub fn serve() -> c_int {
    let Ok(mut line) = io::stdin().as_fd().try_clone_to_owned().map(UnixStream::from) else { return 1 };
    let mut signal = [0];
    loop {
        match line.read_exact(&mut signal) {
            Ok(()) => _ = line.write_all(&[Set::of(&[signal[0].into()]).take(Duration::ZERO).is_some().into()]),
            Err(error) if error.kind() == ErrorKind::WouldBlock => while Set::all().take(Duration::ZERO).is_some() {},
            Err(_) => return 0,
        }
    }
}
