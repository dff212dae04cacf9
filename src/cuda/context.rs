//! One device's context.

use super::{Guarded, Scope, failed};
use crate::error::Error;
use core::ffi::c_int;
use cudarc::driver::CudaContext;
use std::sync::Arc;

/// A device's primary context.
pub struct Context(pub(crate) Guarded<Arc<CudaContext>>);

impl Context {
    /// Loads the driver, unless it is loaded.
    pub fn open(ordinal: usize) -> Result<Self, Error> {
        let _scope = Scope::new()?;
        let context = CudaContext::new(ordinal.min(c_int::MAX as usize));
        context.map(|context| Self(Guarded::new(context))).map_err(failed(&format!("open device {ordinal}")))
    }

    /// Makes it the thread's current context.
    pub fn enter(&self) -> Result<Scope, Error> {
        Scope::of(&self.0)
    }

    /// In bytes.
    pub fn total_memory(&self, _: &Scope) -> Result<usize, Error> {
        self.0.total_mem().map_err(failed("tell the size of the device's memory"))
    }
}
