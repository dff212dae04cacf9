//! Calls about other libraries' contexts and streams, which the wheel makes.

use super::{Context, Fence, Scope, Stream, failed, wait_for_all_work};
use crate::error::Error;
use cudarc::driver::{result::device, sys};

fn is_in_use(_: &Scope, ordinal: i32) -> bool {
    let (mut flags, mut is_active) = (0, 0);
    // SAFETY: rule 1 (in scope), and both pointers are valid.
    let ask = |device| unsafe { sys::cuDevicePrimaryCtxGetState(device, &mut flags, &mut is_active) }.result();
    device::get(ordinal).and_then(ask).is_ok() && is_active != 0
}

impl Context {
    /// The contexts of the devices that any library in this process uses.
    pub fn all_in_use() -> Result<Vec<Self>, Error> {
        let scope = Scope::new()?;
        let ordinals = 0..device::get_count().map_err(failed("count devices"))?;
        ordinals.filter(|&ordinal| is_in_use(&scope, ordinal)).map(|ordinal| Self::open(ordinal as usize)).collect()
    }

    /// In bytes.
    pub fn free_memory(&self, _: &Scope) -> Result<usize, Error> {
        self.0.mem_get_info().map(|(free, _)| free).map_err(failed("tell how much memory is free"))
    }

    /// Waits for the work that all its streams have now, and spoils no graph capture.
    pub fn wait_for_all_work(&self, scope: &Scope) {
        wait_for_all_work(scope, &self.0);
    }

    /// Queues a copy from this device to another, which unlike the plain one needs no peer access. Returns the driver's
    /// status, which is 0 after a success.
    ///
    /// # Safety
    /// Both addresses are followed by `len` bytes of their devices' memory, which are the caller's in `stream`'s order.
    pub unsafe fn copy_to_peer(
        &self,
        _: &Scope,
        from: usize,
        peer: &Self,
        to: usize,
        len: usize,
        stream: Stream<'_>,
    ) -> i32 {
        // SAFETY: rule 1 (in scope), and the caller's promise.
        unsafe {
            sys::cuMemcpyPeerAsync(to as u64, peer.0.cu_ctx(), from as u64, self.0.cu_ctx(), len, stream.0) as i32
        }
    }
}

impl Stream<'_> {
    /// As the driver names it.
    pub fn handle(self) -> usize {
        self.0.addr()
    }

    /// Whether it is the current context's default stream.
    pub fn is_default(self) -> bool {
        self.0.is_null()
    }

    /// The default stream belongs to the scope's context.
    pub fn belongs_to(self, _: &Scope, context: &Context) -> bool {
        let mut own = core::ptr::null_mut();
        // SAFETY: rule 1 (in scope). The stream is alive, and `own` is valid for writing.
        unsafe { sys::cuStreamGetCtx(self.0, &mut own) }.result().is_ok() && own == context.0.cu_ctx()
    }
}

impl Fence {
    /// At the end of the work that `stream` has now.
    pub fn after(scope: &Scope, context: &Context, stream: Stream<'_>) -> Result<Self, Error> {
        let fence = Self::new(scope, &context.0)?;
        fence.record(scope, stream).map(|()| fence)
    }

    /// Whether the driver has [`Self::after_all_work`], as it has from CUDA 12.5.
    pub fn can_follow_all_work(scope: &Scope) -> bool {
        scope.permit.0.record_context.is_some()
    }

    /// At the end of the work that all streams of `context` have now. It spoils every graph capture in that context, so it
    /// fails during one that the driver admits to.
    pub fn after_all_work(context: &Context) -> Result<Self, Error> {
        let scope = context.enter()?;
        // The default stream shows the captures of streams that wait for it.
        let record = scope.permit.0.record_context.filter(|_| !Self::is_capturing(&scope, Stream::DEFAULT));
        let record = record.ok_or_else(|| Error::invalid("a graph is being captured"))?;
        let fence = Self::new(&scope, &context.0)?;
        // SAFETY: rule 1 (in scope), and the event is that context's.
        let recorded = unsafe { record(context.0.cu_ctx(), fence.0.cu_event()) };
        recorded.result().map(|()| fence).map_err(failed("record an event"))
    }
}
