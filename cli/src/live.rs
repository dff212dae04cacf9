//! Handing the run so far to `millpond report --pid`, through a socket that is named after this process.

use crate::kernel::tree;
use crate::observe::{Progress, Stretch};
use crate::recording::{self, Peak, Recording, Search, Sought};
use crate::searches;
use anyhow::{Context, Result, ensure};
use rustix::net::sockopt::socket_peercred;
use rustix::process::geteuid;
use serde::{Deserialize, Serialize};
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::Duration;

/// It leaves time for a search that is going on, and for the caller's own.
const TIMEOUT: Duration = Duration::from_secs(150);
const MAX_REQUEST_BYTES: u64 = 1024;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);

/// The first line from the caller. A recording comes back.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Request {
    /// The run so far, after a search for its holders.
    Run,
    /// The run with the stretch's peak in the place of its own, and one search for what the stretch has kept.
    Stretch { stretch: Stretch, wants_holders: bool },
}

fn of_stretch(
    progress: &Progress,
    searches: &searches::Shared,
    stretch: Stretch,
    wants_holders: bool,
) -> Option<Recording> {
    let [at_peak, sites] = progress.lines_of(stretch)?;
    let searched = wants_holders.then(|| searches.lock().of_stretch(stretch)).flatten();
    let kept = searched.unwrap_or(Search {
        ms: 0,
        pid: stretch.process,
        sought: Sought::Growth,
        kib: 0,
        sites,
        holders: Vec::new(),
    });
    let peak = Some(Peak { sites: at_peak, ..Peak::default() });
    Some(Recording { frames: Vec::new(), peak, searches: vec![kept], ..progress.recording()? })
}

/// Containers may share a network namespace, and each have a process with this id.
fn address(process: i32) -> io::Result<SocketAddr> {
    let namespace = std::fs::metadata("/proc/self/ns/pid").map_or(0, |link| link.ino());
    SocketAddr::from_abstract_name(format!("millpond-report-{namespace}-{process}"))
}

/// Answers this user and root, from a thread that lasts as long as the process.
pub fn serve(progress: Progress, searches: searches::Shared) -> io::Result<()> {
    let listener = UnixListener::bind_addr(&address(std::process::id() as i32)?)?;
    let answer = move |line: UnixStream| {
        let user = socket_peercred(&line)?.uid;
        ensure!(user == geteuid() || user.is_root());
        line.set_write_timeout(Some(TIMEOUT))?;
        line.set_read_timeout(Some(REQUEST_TIMEOUT))?;
        let mut request = String::new();
        BufReader::new((&line).take(MAX_REQUEST_BYTES)).read_line(&mut request)?;
        let recording = match serde_json::from_str(&request)? {
            Request::Run => {
                searches.lock().answer_all();
                progress.recording()
            }
            Request::Stretch { stretch, wants_holders } => of_stretch(&progress, &searches, stretch, wants_holders),
        };
        recording::write(recording.context("the run is over")?, BufWriter::new(line))
    };
    let work = move || listener.incoming().map_while(Result::ok).for_each(|line| _ = answer(line));
    std::thread::Builder::new().spawn(work).map(drop)
}

/// `process` is a `millpond run`, or any process of its job.
pub fn fetch(process: i32, request: Request) -> Result<Recording> {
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
    // A command that refuses this user has closed its end, which the reading then reports.
    let _ = (&line).write_all(format!("{}\n", serde_json::to_string(&request)?).as_bytes());
    let recording = recording::read(BufReader::new(line));
    let recording =
        recording.with_context(|| format!("the run of process {process} has ended, or is another user's"))?;
    Ok(Recording { is_running: true, ..recording })
}
