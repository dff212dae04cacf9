//! Receiving the boards on which heaps and pools publish, and the programs' marks.
//!
//! A board is read with `pread` and never mapped, so nothing that its writer does to it can fault this process.

use super::counters;
use crate::kernel::tree::Tree;
use millpond::__private::watch::{self, Counters};
use rustix::fs::{SealFlags, fcntl_add_seals, fcntl_get_seals};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SocketFlags};
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::time::{Duration, Instant};

const BACKLOG: i32 = 4096;
/// How long a caller has to send its board.
const TIMEOUT: Duration = Duration::from_secs(10);

pub struct Board {
    /// Differs between all the boards of a run.
    pub number: u64,
    pub process: i32,
    file: File,
}

pub struct Boards {
    /// For the environment of the job.
    pub key: u64,
    listener: OwnedFd,
    callers: Vec<(OwnedFd, i32, Instant)>,
    received: u64,
    /// Each with its last whole reading.
    pub counters: Vec<(Board, Option<Counters>)>,
    /// Those that have arrived, for someone else to take.
    pub stacks: Vec<Board>,
    /// Each with its process and its time by `now_ms`.
    pub marks: Vec<(i32, u64, String)>,
}

impl Board {
    pub fn words(&self, start: usize, count: usize) -> Option<Vec<u64>> {
        let mut bytes = vec![0; count * 8];
        self.file.read_exact_at(&mut bytes, (start as u64).checked_mul(8)?).ok()?;
        Some(bytes.as_chunks().0.iter().copied().map(u64::from_ne_bytes).collect())
    }

    /// The bytes of its pages that have been written.
    pub fn resident_bytes(&self) -> u64 {
        self.file.metadata().map_or(0, |file| file.blocks() * 512)
    }

    /// The kernel refuses this seal while the writer has its mapping: until it ends, calls `exec` or drops its pool.
    pub fn is_in_use(&self, tree: &Tree) -> bool {
        tree.members.contains_key(&self.process) && fcntl_add_seals(&self.file, SealFlags::WRITE) == Err(Errno::BUSY)
    }
}

/// The message, and the board if it has one.
fn receive(line: &OwnedFd) -> Result<(Vec<u8>, Option<File>), Errno> {
    let (mut greeting, mut room) =
        ([0; 32 + watch::MAX_LABEL], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
    let mut control = RecvAncillaryBuffer::new(&mut room);
    let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    let len = net::recvmsg(line, &mut [IoSliceMut::new(&mut greeting)], &mut control, flags)?.bytes;
    let file = match control.drain().next() {
        Some(RecvAncillaryMessage::ScmRights(mut files)) => files.next(),
        _ => None,
    };
    // Only a file in memory has seals, and reading one never blocks.
    file.as_ref().map(fcntl_get_seals).transpose()?;
    Ok((greeting[..len].to_vec(), file.map(File::from)))
}

impl Boards {
    pub fn listen() -> io::Result<Self> {
        let key = RandomState::new().hash_one(std::process::id()).max(1);
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let listener = net::socket_with(AddressFamily::UNIX, net::SocketType::SEQPACKET, flags, None)?;
        net::bind(&listener, &net::SocketAddrUnix::new_abstract_name(&watch::address(key))?)?;
        net::listen(&listener, BACKLOG)?;
        let (callers, counters, stacks, marks) = Default::default();
        Ok(Self { key, listener, callers, received: 0, counters, stacks, marks })
    }

    /// Takes the boards that have arrived, and returns who sent them. Another user's process has to be in the tree,
    /// as a server's worker is that has given up root.
    pub fn accept(&mut self, tree: &Tree) -> Vec<i32> {
        let arrivals = std::iter::from_fn(|| net::accept_with(&self.listener, SocketFlags::CLOEXEC).ok());
        for line in arrivals.take(BACKLOG as usize) {
            let Ok(peer) = net::sockopt::socket_peercred(&line) else { continue };
            let process = peer.pid.as_raw_nonzero().get();
            if peer.uid == rustix::process::geteuid() || tree.reaches(process) {
                self.callers.push((line, process, Instant::now()));
            }
        }
        let mut senders = Vec::new();
        self.callers.retain(|(line, process, since)| match receive(line) {
            Ok((message, None)) => {
                self.marks.extend(
                    counters::decode_mark(&message).map(|(clock_ms, label)| (*process, clock_ms, label.to_owned())),
                );
                false
            }
            Ok((greeting, Some(file))) => {
                self.received += 1;
                let board = Board { number: self.received, process: *process, file };
                match &greeting[..] {
                    watch::COUNTERS => self.counters.push((board, None)),
                    millpond_probe::board::GREETING => self.stacks.push(board),
                    _ => return false,
                }
                senders.push(*process);
                false
            }
            Err(error) => error == Errno::AGAIN && since.elapsed() < TIMEOUT,
        });
        senders
    }

    pub fn refresh(&mut self, tree: &Tree) {
        self.counters.retain(|(board, _)| board.is_in_use(tree));
        for (board, last) in &mut self.counters {
            *last = board.words(0, watch::COUNTER_WORDS).and_then(|words| counters::decode(&words)).or(last.take());
        }
    }

    pub fn readings(&self) -> impl Iterator<Item = (&Board, &Counters)> {
        self.counters.iter().filter_map(|(board, reading)| Some((board, reading.as_ref()?)))
    }
}
