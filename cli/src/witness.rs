//! Tells a signal for the whole process group from one for this command alone.
//!
//! The first kind, such as Ctrl-C or a scheduler's `killpg`, reaches the program by itself, and passing it on would
//! deliver it twice. Nothing in a signal says which kind it is. So one more process in the group blocks all signals,
//! and is asked whether it has this one too. It runs under another name, so that `pkill millpond` misses it.
//!
//! It also continues the command, which stops when the program does, if someone continues the program alone.

use crate::signals::{self, Set};
use procfs::process::Process;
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

/// How often it looks at a program that is stopped.
const POLL_TIME: Duration = Duration::from_millis(20);
/// Requests that are no signal's number.
const COMMAND_STOPS: u8 = 254;
const COMMAND_RUNS: u8 = 255;

pub struct Witness {
    process: Child,
    line: UnixStream,
}

impl Witness {
    /// Call it with all signals blocked: the witness inherits the mask.
    pub fn start(program: i32) -> io::Result<Self> {
        let (line, far_end) = UnixStream::pair()?;
        line.set_read_timeout(Some(TIMEOUT))?;
        let mut command = Command::new("/proc/self/exe");
        command
            .arg0(NAME)
            .arg(program.to_string())
            .env_clear()
            .stdin(OwnedFd::from(far_end))
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        Ok(Self { process: command.spawn()?, line })
    }

    pub fn id(&self) -> u32 {
        self.process.id()
    }

    /// Turns on or off that the witness sends this process `SIGCONT` whenever the program is not stopped.
    pub fn continue_us_with_program(&mut self, is_on: bool) -> io::Result<()> {
        self.line.write_all(&[if is_on { COMMAND_STOPS } else { COMMAND_RUNS }])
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
    let Some(program) = std::env::args().nth(1).and_then(|id| id.parse().ok()) else { return 1 };
    let is_stopped =
        || Process::new(program).and_then(|program| program.stat()).is_ok_and(|stat| matches!(stat.state, 'T' | 't'));
    let (command, mut request) = (std::os::unix::process::parent_id(), [COMMAND_RUNS]);
    loop {
        let is_command_stopped = request == [COMMAND_STOPS];
        let _ = line.set_read_timeout(Some(if is_command_stopped { POLL_TIME } else { TIMEOUT }));
        match line.read_exact(&mut request).map_err(|error| error.kind()) {
            Ok(()) if request[0] >= COMMAND_STOPS => {}
            Ok(()) => _ = line.write_all(&[Set::of(&[request[0].into()]).take(Duration::ZERO).is_some().into()]),
            Err(ErrorKind::WouldBlock) if is_command_stopped => {
                signals::send(command, if is_stopped() { 0 } else { libc::SIGCONT })
            }
            Err(ErrorKind::WouldBlock) => while Set::all().take(Duration::ZERO).is_some() {},
            Err(_) => return 0,
        }
    }
}
