//! Which free bytes of a device pool a stream may still be using.
//!
//! A dropped buffer is free at once, with a fence at the end of its stream's work. The same stream reuses it without
//! waiting. Another stream is made to wait for the fence, and so is the processor before it unmaps.

use super::device::DeviceWork;
use crate::cuda::{Context, Fence, Scope, Stream};
use crate::error::Error;
use crate::os::Span;
use crate::sync::Mutex;
use std::collections::BTreeMap;
use std::sync::Arc;

/// Events that are kept for reuse.
const MAX_SPARE: usize = 256;

#[derive(Clone)]
struct Mark {
    end: usize,
    stream_id: u64,
    fence: Arc<Fence>,
}

#[derive(Default)]
struct Marks {
    /// By their starts. None overlaps another.
    marks: BTreeMap<usize, Mark>,
    spare: Vec<Arc<Fence>>,
}

pub(in crate::pool) struct Fences {
    marks: Mutex<Marks>,
    pub(in crate::pool) context: Context,
}

impl Fences {
    pub(super) fn new(context: Context) -> Self {
        Self { marks: Mutex::new(Marks::default()), context }
    }

    /// Orders the later work of `stream` after all that has used `span`.
    pub(in crate::pool) fn hand_to(&self, scope: &Scope, span: Span, stream: Stream<'_>, id: u64) {
        self.remove(span, |fence, stream_id| {
            if stream_id != id && Fence::make_wait(scope, stream, &fence.0).is_err() {
                fence.wait();
            }
        });
    }

    /// Puts a fence on `span`, which has none, at the end of the work that `stream` has now.
    pub(in crate::pool) fn set(&self, scope: &Scope, span: Span, stream: Stream<'_>, id: u64) -> Result<(), Error> {
        let spare = self.marks.lock().spare.pop();
        let fence = spare.map_or_else(|| Fence::new(scope, &self.context.0).map(Arc::new), Ok)?;
        fence.record(scope, stream)?;
        self.marks.lock().marks.insert(span.start, Mark { end: span.end, stream_id: id, fence });
        Ok(())
    }

    /// Takes the fences off `span`, and calls `visit` for each, with the id of its stream.
    pub(in crate::pool) fn remove(&self, span: Span, mut visit: impl FnMut(&Fence, u64)) {
        while let Some(Mark { stream_id, mut fence, .. }) = { self.marks.lock().cut_last(span) } {
            visit(&fence, stream_id);
            let mut marks = self.marks.lock();
            if marks.spare.len() < MAX_SPARE && Arc::get_mut(&mut fence).is_some() {
                marks.spare.push(fence);
            }
        }
    }
}

impl DeviceWork for Fences {
    const WAITS_FOR_DEVICE: bool = false;

    fn context(&self) -> &Context {
        &self.context
    }

    fn wait_for(&self, _: &Scope, addresses: core::ops::Range<usize>) {
        self.remove(Span::between(addresses.start, addresses.end), |fence, _| fence.wait());
    }
}

impl Marks {
    /// Takes out the part within `span` of the last mark that overlaps it.
    fn cut_last(&mut self, span: Span) -> Option<Mark> {
        let (&start, _) = self.marks.range(..span.end).next_back().filter(|(_, mark)| mark.end > span.start)?;
        let mark = self.marks.remove(&start)?;
        for rest in (Span { start, end: mark.end }).around(span).into_iter().filter(|rest| !rest.is_empty()) {
            self.marks.insert(rest.start, Mark { end: rest.end, ..mark.clone() });
        }
        Some(mark)
    }
}
