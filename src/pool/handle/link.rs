//! What the clones of a pool share, and what becomes of it in a forked child.

use crate::error::Error;
use crate::os::Generation;
use crate::pool::block::Supplier;
use crate::pool::engine::{Config, Engine};
use crate::pool::remote::{Server, Worker};
use crate::pool::source::{HostSource, SharedFile, Source};
use crate::sync::{Acquire, Release, plain::AtomicPtr};
use std::sync::Arc;

/// One process's way into a pool. Dropping it closes the pool, if that is this process's.
pub(in crate::pool) struct Link {
    generation: Generation,
    supplier: Supplier,
    server: Option<Server>,
}

/// What a forked child uses instead of its parent's link, whose locks and threads it does not have.
pub(in crate::pool) enum AfterFork {
    /// A new host pool.
    NewHostPool(Config),
    /// The same shared pool, as a worker.
    Connect(String),
    #[cfg(feature = "cuda")]
    Refuse,
}

pub(in crate::pool) struct Handle {
    /// From `Box::into_raw`. Those of earlier generations are never freed.
    link: AtomicPtr<Link>,
    pub(super) after_fork: AfterFork,
    /// The generation that made the pool.
    #[cfg(feature = "allocator-api2")]
    pub(super) made_in: Generation,
}

impl Link {
    /// `file` is that of a shared source.
    pub(in crate::pool) fn open(
        source: impl Source + 'static,
        file: Option<Arc<SharedFile>>,
        config: Config,
    ) -> Result<Self, Error> {
        let engine = Engine::new(Box::new(source), config, file.is_some());
        let mut link = Self::to(Supplier::Local(engine.clone()));
        engine.start_helper()?;
        link.server = file.map(|file| Server::start(engine, file)).transpose()?;
        Ok(link)
    }

    pub(in crate::pool) fn to(supplier: Supplier) -> Self {
        Self { generation: Generation::current(), supplier, server: None }
    }

    pub(in crate::pool) fn address(&self) -> Option<String> {
        self.server.as_ref().map(|server| server.address.clone())
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.server = None;
        if let Supplier::Local(engine) = &self.supplier {
            engine.close();
        }
    }
}

impl AfterFork {
    pub(in crate::pool) fn open(&self) -> Result<Link, Error> {
        match self {
            Self::NewHostPool(config) => Link::open(HostSource::new(), None, *config),
            Self::Connect(address) => Ok(Link::to(Supplier::Remote(Worker::connect(address)?))),
            #[cfg(feature = "cuda")]
            Self::Refuse => Err(Error::invalid("a pinned or device pool cannot be used in a forked child")),
        }
    }
}

impl Handle {
    pub(in crate::pool) fn new(link: Link, after_fork: AfterFork) -> Arc<Self> {
        Arc::new(Self {
            link: AtomicPtr::new(Box::into_raw(Box::new(link))),
            after_fork,
            #[cfg(feature = "allocator-api2")]
            made_in: Generation::current(),
        })
    }

    /// `Err` holds the link of an earlier generation.
    #[inline(always)]
    pub(super) fn current(&self) -> Result<&Supplier, *mut Link> {
        let pointer = self.link.load(Acquire);
        // SAFETY: a link that was published lives as long as the handle.
        let link = unsafe { &*pointer };
        if link.generation.is_current() { Ok(&link.supplier) } else { Err(pointer) }
    }

    pub(in crate::pool) fn supplier(&self) -> Result<&Supplier, Error> {
        self.current().or_else(|inherited| {
            let own = Box::into_raw(Box::new(self.after_fork.open()?));
            if self.link.compare_exchange(inherited, own, Release, Acquire).is_err() {
                // SAFETY: another thread was first, so nobody has seen ours.
                drop(unsafe { Box::from_raw(own) });
            }
            self.supplier()
        })
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        if self.current().is_ok() {
            // SAFETY: the handle owns its link.
            drop(unsafe { Box::from_raw(*self.link.get_mut()) });
        }
    }
}
