//! What the clones of a pool share, and what becomes of it in a forked child.

use crate::error::Error;
use crate::os::Generation;
use crate::pool::block::Supplier;
use crate::pool::engine::{Config, Engine};
use crate::pool::source::{HostSource, Source};
#[cfg(native)]
use crate::pool::{remote::Server, remote::Worker, source::SharedFile};
use crate::sync::plain::Published;
use std::sync::Arc;

/// One process's way into a pool. Dropping it closes the pool, if that is this process's.
pub(in crate::pool) struct Link {
    generation: Generation,
    supplier: Supplier,
    #[cfg(native)]
    server: Option<Server>,
}

/// What a forked child uses instead of its parent's link, whose locks and threads it does not have.
pub(in crate::pool) enum AfterFork {
    /// A new host pool.
    NewHostPool(Config),
    /// The same shared pool, as a worker.
    #[cfg(native)]
    Connect(String),
    #[cfg(feature = "cuda")]
    Refuse,
}

pub(in crate::pool) struct Handle {
    /// From `Box::into_raw`. Those of earlier generations are never freed.
    link: Published<Link>,
    pub(in crate::pool) after_fork: AfterFork,
    /// The generation that made the pool.
    #[cfg(feature = "allocator-api2")]
    pub(super) made_in: Generation,
}

impl Link {
    /// To a pool of this process alone.
    pub(in crate::pool) fn open(source: impl Source + 'static, config: Config) -> Result<Self, Error> {
        let engine = Engine::new(Box::new(source), config);
        // First, so that a failure closes the engine.
        let link = Self::to(Supplier::Local(engine.clone()));
        engine.start_helper().map(|()| link)
    }

    /// To a new shared pool on the pages of `file`. Returns its address too.
    #[cfg(native)]
    pub(in crate::pool) fn serve(
        source: impl Source + 'static,
        file: Arc<SharedFile>,
        config: Config,
    ) -> Result<(Self, String), Error> {
        let mut link = Self::open(source, Config { is_shared: true, ..config })?;
        let Supplier::Local(engine) = &link.supplier else { unreachable!("it was opened here") };
        let address = link.server.insert(Server::start(engine.clone(), file)?).address.clone();
        Ok((link, address))
    }

    fn to(supplier: Supplier) -> Self {
        Self {
            generation: Generation::current(),
            supplier,
            #[cfg(native)]
            server: None,
        }
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        #[cfg(native)]
        drop(self.server.take());
        match &self.supplier {
            Supplier::Local(engine) => engine.close(),
            #[cfg(native)]
            Supplier::Remote(_) => {}
        }
    }
}

impl AfterFork {
    pub(in crate::pool) fn open(&self) -> Result<Link, Error> {
        match self {
            Self::NewHostPool(config) => Link::open(HostSource::new(), *config),
            #[cfg(native)]
            Self::Connect(address) => Ok(Link::to(Supplier::Remote(Worker::connect(address)?))),
            #[cfg(feature = "cuda")]
            Self::Refuse => Err(Error::invalid("a pinned or device pool cannot be used in a forked child")),
        }
    }
}

impl Handle {
    pub(in crate::pool) fn new(link: Link, after_fork: AfterFork) -> Arc<Self> {
        Arc::new(Self {
            link: Published::of(Box::into_raw(Box::new(link))),
            after_fork,
            #[cfg(feature = "allocator-api2")]
            made_in: Generation::current(),
        })
    }

    /// `Err` holds the link of an earlier generation.
    #[inline(always)]
    pub(super) fn current(&self) -> Result<&Supplier, *mut Link> {
        let pointer = self.link.get();
        // SAFETY: a link that was published lives as long as the handle.
        let link = unsafe { &*pointer };
        if link.generation.is_current() { Ok(&link.supplier) } else { Err(pointer) }
    }

    pub(in crate::pool) fn supplier(&self) -> Result<&Supplier, Error> {
        self.current().or_else(|inherited| {
            let own = Box::into_raw(Box::new(self.after_fork.open()?));
            if !self.link.replace(inherited, own) {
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
            drop(unsafe { Box::from_raw(self.link.get()) });
        }
    }
}
