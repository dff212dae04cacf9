//! Local sockets that carry whole messages, under abstract names, which leave nothing in any file system.

use super::{Descriptor, Errno, checked, descriptor, restarting};
use core::ffi::c_int;
use core::mem::zeroed;
use core::ptr::null_mut;
use std::os::fd::RawFd;

const KIND: c_int = libc::SOCK_SEQPACKET | libc::SOCK_CLOEXEC;

pub(crate) struct Socket(pub(crate) Descriptor);

/// One entry for [`wait_for_any`].
#[repr(transparent)]
pub(crate) struct Watch(libc::pollfd);

/// The control message that carries descriptors.
#[repr(C)]
pub(super) struct Rights<const N: usize> {
    header: libc::cmsghdr,
    numbers: [RawFd; N],
}

type AddressCall = unsafe extern "C" fn(c_int, *const libc::sockaddr, libc::socklen_t) -> c_int;

impl Socket {
    /// A new socket, after `call` (`bind` or `connect`) with `name`.
    fn at(name: &str, flags: c_int, call: AddressCall) -> Result<Self, Errno> {
        let (address, len) = abstract_address(name.as_bytes())?;
        // SAFETY: the call takes no pointers.
        let socket = Descriptor::from_call(|| unsafe { libc::socket(libc::AF_UNIX, KIND | flags, 0) })?;
        // SAFETY: `address` is valid for reading `len` bytes.
        restarting(|| unsafe { call(socket.number, (&raw const address).cast(), len) } as isize)?;
        Ok(Self(socket))
    }

    pub(crate) fn listen(name: &str) -> Result<Self, Errno> {
        let socket = Self::at(name, libc::SOCK_NONBLOCK, libc::bind)?;
        // SAFETY: the call takes no pointers.
        checked(|| unsafe { libc::listen(socket.0.number, libc::SOMAXCONN) } as isize)?;
        Ok(socket)
    }

    pub(crate) fn connect(name: &str) -> Result<Self, Errno> {
        Self::at(name, 0, libc::connect)
    }

    pub(crate) fn pair() -> Result<[Self; 2], Errno> {
        let pair = Descriptor::open(|| {
            let mut numbers = [0; 2];
            // SAFETY: `numbers` is valid for writing two descriptors.
            checked(|| unsafe { libc::socketpair(libc::AF_UNIX, KIND, 0, numbers.as_mut_ptr()) } as isize)?;
            Ok(numbers)
        })?;
        Ok(pair.map(Self))
    }

    /// Does not block.
    pub(crate) fn accept(&self) -> Result<Self, Errno> {
        // SAFETY: the peer's address is not asked for.
        let accept = || unsafe { libc::accept4(self.0.number, null_mut(), null_mut(), libc::SOCK_CLOEXEC) };
        Descriptor::from_call(accept).map(Self)
    }

    /// Whether the other end belongs to the user that this process runs as.
    pub(crate) fn is_own_user(&self) -> bool {
        peer_user(self.0.number) == Some(own_user())
    }

    /// Sends without blocking, and without `SIGPIPE`.
    pub(crate) fn send(&self, bytes: &[u8], descriptors: Option<[&Descriptor; 3]>) -> Result<(), Errno> {
        let mut part = libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
        let mut rights = descriptors.map(|descriptors| Rights::new(descriptors.map(|descriptor| descriptor.number)));
        let message = message(&mut part, rights.as_mut());
        let flags = libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL;
        // SAFETY: `message` points to `part`, `bytes` and `rights`, which the kernel only reads.
        restarting(|| unsafe { libc::sendmsg(self.0.number, &message, flags) }).map(drop)
    }

    /// Waits for the next message. It is empty once the other end has gone.
    pub(crate) fn receive<'a>(&self, room: &'a mut [u8]) -> Result<&'a [u8], Errno> {
        // SAFETY: `room` is valid for writing its length.
        let len = restarting(|| unsafe { libc::recv(self.0.number, room.as_mut_ptr().cast(), room.len(), 0) })?;
        Ok(&room[..len])
    }

    /// Takes a message that has arrived, fills `room` and carries three descriptors.
    pub(crate) fn receive_descriptors(&self, room: &mut [u8]) -> Result<[Descriptor; 3], Errno> {
        let mut part = libc::iovec { iov_base: room.as_mut_ptr().cast(), iov_len: room.len() };
        let mut rights = Rights::new([-1; 3]);
        Descriptor::open(|| {
            let mut message = message(&mut part, Some(&mut rights));
            let flags = libc::MSG_DONTWAIT | libc::MSG_CMSG_CLOEXEC;
            // SAFETY: `message` points to `part`, `room` and `rights`, which are valid for writing.
            let len = restarting(|| unsafe { libc::recvmsg(self.0.number, &mut message, flags) })?;
            if len == part.iov_len && !rights.numbers.contains(&-1) {
                return Ok(rights.numbers);
            }
            for number in rights.numbers.into_iter().filter(|&number| number != -1) {
                // SAFETY: the kernel has just given it to us.
                unsafe { descriptor::close(number) };
            }
            Err(if message.msg_flags & libc::MSG_CTRUNC == 0 { libc::ECONNREFUSED } else { libc::EMFILE })
        })
    }

    /// Makes both ends read as gone.
    pub(crate) fn shut_down(&self) {
        // SAFETY: the call takes no pointers.
        crate::sync::keeping_errno(|| unsafe { libc::shutdown(self.0.number, libc::SHUT_RDWR) });
    }

    pub(crate) fn watch(&self) -> Watch {
        Watch(libc::pollfd { fd: self.0.number, events: libc::POLLIN, revents: 0 })
    }

    /// Ready when there is room to send, or the other end has gone.
    pub(crate) fn watch_for_room(&self) -> Watch {
        Watch(libc::pollfd { fd: self.0.number, events: libc::POLLOUT, revents: 0 })
    }
}

pub(super) fn abstract_address(name: &[u8]) -> Result<(libc::sockaddr_un, libc::socklen_t), Errno> {
    let mut address = libc::sockaddr_un { sun_family: libc::AF_UNIX as _, sun_path: [0; 108] };
    let path = address.sun_path.get_mut(1..=name.len()).ok_or(libc::ENAMETOOLONG)?;
    path.iter_mut().zip(name).for_each(|(slot, &byte)| *slot = byte as _);
    Ok((address, (size_of::<libc::sa_family_t>() + 1 + name.len()) as libc::socklen_t))
}

pub(super) fn peer_user(socket: RawFd) -> Option<libc::uid_t> {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut size = size_of::<libc::ucred>() as libc::socklen_t;
    let (value, len) = ((&raw mut peer).cast(), &raw mut size);
    // SAFETY: `value` is valid for writing `size` bytes.
    checked(|| unsafe { libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, value, len) } as isize).ok()?;
    Some(peer.uid)
}

pub(super) fn own_user() -> libc::uid_t {
    // SAFETY: the call has no preconditions.
    unsafe { libc::geteuid() }
}

impl<const N: usize> Rights<N> {
    pub(super) fn new(numbers: [RawFd; N]) -> Self {
        // SAFETY: the header is made of integers.
        let mut header: libc::cmsghdr = unsafe { zeroed() };
        (header.cmsg_len, header.cmsg_level, header.cmsg_type) =
            ((size_of_val(&header) + size_of_val(&numbers)) as _, libc::SOL_SOCKET, libc::SCM_RIGHTS);
        Self { header, numbers }
    }
}

pub(super) fn message<const N: usize>(part: &mut libc::iovec, rights: Option<&mut Rights<N>>) -> libc::msghdr {
    // SAFETY: the header is made of integers and raw pointers.
    let mut message: libc::msghdr = unsafe { zeroed() };
    (message.msg_iov, message.msg_iovlen) = (part, 1);
    if let Some(rights) = rights {
        (message.msg_control, message.msg_controllen) =
            (core::ptr::from_mut(rights).cast(), size_of::<Rights<N>>() as _);
    }
    message
}

impl Watch {
    /// Whether there is a message or a connection, or the other end has gone.
    pub(crate) fn is_ready(&self) -> bool {
        self.0.revents != 0
    }
}

/// Returns whether any is ready. A negative limit is none.
pub(crate) fn wait_for_any(watches: &mut [Watch], limit_ms: c_int) -> Result<bool, Errno> {
    // SAFETY: `watches` is valid for writing its length.
    let poll = || unsafe { libc::poll(watches.as_mut_ptr().cast(), watches.len() as _, limit_ms) } as isize;
    restarting(poll).map(|ready| ready > 0)
}
