//! Handing the run so far to `millpond report --pid`, through a socket that is named after this process.

use crate::kernel::tree;
use crate::observe::Progress;
use crate::recording::{self, Recording};
use anyhow::{Context, Result, ensure};
use rustix::net::sockopt::socket_peercred;
use rustix::process::geteuid;
use std::io::{self, BufReader, BufWriter};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::Duration;

const TIMEOUT: Duration = Duration::from_secs(20);

/// Containers may share a network namespace, and each have a process with this id.
fn address(process: i32) -> io::Result<SocketAddr> {
    let namespace = std::fs::metadata("/proc/self/ns/pid").map_or(0, |link| link.ino());
    SocketAddr::from_abstract_name(format!("millpond-report-{namespace}-{process}"))
}

/// Answers this user and root, from a thread that lasts as long as the process.
pub fn serve(progress: Progress) -> io::Result<()> {
    let listener = UnixListener::bind_addr(&address(std::process::id() as i32)?)?;
    let answer = move |line: UnixStream| {
        let user = socket_peercred(&line)?.uid;
        ensure!(user == geteuid() || user.is_root());
        line.set_write_timeout(Some(TIMEOUT))?;
        recording::write(progress.recording().context("the run is over")?, BufWriter::new(line))
    };
    let work = move || listener.incoming().map_while(Result::ok).for_each(|line| _ = answer(line));
    std::thread::Builder::new().spawn(work).map(drop)
}

/// `process` is a `millpond run`, or any process of its job.
pub fn fetch(process: i32) -> Result<Recording> {
    ensure!(procfs::process::Process::new(process).is_ok(), "there is no process {process}");
    let connect = |id| {
        let line = UnixStream::connect_addr(&address(id).ok()?).ok()?;
        // Anyone can take a name.
        (socket_peercred(&line).ok()?.pid.as_raw_nonzero().get() == id).then_some(line)
    };
    let line = tree::ancestors(process).find_map(connect);
    let line = line.with_context(|| {
        format!("process {process} is not watched by `millpond run`; try `millpond watch {process}`")
    })?;
    line.set_read_timeout(Some(TIMEOUT))?;
    let recording = recording::read(BufReader::new(line));
    let recording =
        recording.with_context(|| format!("the run of process {process} has ended, or is another user's"))?;
    Ok(Recording { is_running: true, ..recording })
}
