//! The end of all the work that any library in this process has given to any device.

use super::{Context, Fence, Scope, failed};
use crate::error::Error;
use cudarc::driver::{result::device, sys};

/// A fence across each primary context that is in use.
pub(crate) struct Horizon(Vec<Fence>);

fn is_in_use(_: &Scope, ordinal: i32) -> bool {
    let (mut flags, mut is_active) = (0, 0);
    // SAFETY: rule 1 (in scope), and both pointers are valid.
    let ask = |device| unsafe { sys::cuDevicePrimaryCtxGetState(device, &mut flags, &mut is_active) }.result();
    device::get(ordinal).and_then(ask).is_ok() && is_active != 0
}

impl Horizon {
    /// Whether [`Self::now`] returns at once. With a driver before CUDA 12.5 it waits for the work.
    pub(crate) fn is_cheap() -> bool {
        Scope::new().is_ok_and(|scope| scope.permit.0.record_context.is_some())
    }

    /// The driver refuses it during a graph capture, and spoils that capture.
    pub(crate) fn now() -> Result<Self, Error> {
        let (outer, mut fences) = (Scope::new()?, Vec::new());
        let ordinals = 0..device::get_count().map_err(failed("count devices"))?;
        for ordinal in ordinals.filter(|&ordinal| is_in_use(&outer, ordinal)) {
            let context = Context::open(ordinal as usize)?;
            let scope = context.enter()?;
            let Some(record) = scope.permit.0.record_context else {
                context.0.synchronize().map_err(failed("wait for a device"))?;
                continue;
            };
            let fence = Fence::new(&scope, &context.0)?;
            // SAFETY: rule 1 (in scope), and the event is that context's.
            unsafe { record(context.0.cu_ctx(), fence.0.cu_event()) }.result().map_err(failed("record an event"))?;
            fences.push(fence);
        }
        Ok(Self(fences))
    }

    pub(crate) fn is_passed(&self) -> bool {
        self.0.iter().all(Fence::is_passed)
    }

    pub(crate) fn wait(&self) {
        self.0.iter().for_each(Fence::wait);
    }
}
