//! Which free bytes of a device pool a stream may still be using.
//!
//! A dropped buffer is free at once, with a fence at the end of its stream's work. The same stream reuses it without
//! more ado. Another stream is made to wait for the fence, and so is the processor before it unmaps.
//!
//! A pool that only the default stream has used can leave its fences out, and so makes no driver call for most buffers.
//! The processor then waits for that stream before it unmaps, and once when a second stream comes.

use crate::cuda::{Context, Fence, Scope, Stream};
use crate::error::Error;
use crate::os::Span;
use crate::sync::{Lock, plain::AtomicU32};
use core::sync::atomic::Ordering::SeqCst;
use std::collections::BTreeMap;
use std::sync::Arc;

/// Events that are kept for reuse.
const MAX_SPARE: usize = 256;

/// Fences are being left out.
const OMITTING: u32 = 0;
/// They are set again, and the work that has none may not have finished.
const RESUMING: u32 = 1;
const COMPLETE: u32 = 2;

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
    marks: Lock<Marks>,
    stage: AtomicU32,
    pub(in crate::pool) context: Context,
}

impl Fences {
    pub(super) fn new(context: Context) -> Self {
        Self { marks: Lock::new(Marks::default()), stage: AtomicU32::new(COMPLETE), context }
    }

    /// For a new pool, whose user calls [`Self::resume`] before it gives a block to any stream but the default one.
    pub(in crate::pool) fn omit(&self) {
        self.stage.store(OMITTING, SeqCst);
    }

    pub(in crate::pool) fn are_omitted(&self) -> bool {
        self.stage.load(SeqCst) == OMITTING
    }

    pub(in crate::pool) fn resume(&self, scope: &Scope) {
        if self.stage.fetch_max(RESUMING, SeqCst) != COMPLETE {
            self.context.wait_for_default_stream(scope);
            self.stage.store(COMPLETE, SeqCst);
        }
    }

    /// Orders the later work of `stream` after all that has used `span`.
    pub(in crate::pool) fn hand_to(&self, scope: &Scope, span: Span, stream: Stream<'_>, id: u64) {
        self.lift(span, |fence, stream_id| {
            if stream_id != id && Fence::hold_up(scope, stream, &fence.0).is_err() {
                fence.wait();
            }
        });
    }

    /// Waits for all that has used `span`.
    pub(super) fn wait_for(&self, scope: &Scope, span: Span) {
        if self.stage.load(SeqCst) != COMPLETE {
            self.context.wait_for_default_stream(scope);
        }
        self.lift(span, |fence, _| fence.wait());
    }

    /// Puts a fence on `span`, which has none, at the end of the work that `stream` has now.
    pub(in crate::pool) fn set(&self, scope: &Scope, span: Span, stream: Stream<'_>, id: u64) -> Result<(), Error> {
        let spare = self.marks.lock().spare.pop();
        let fence = spare.map_or_else(|| Fence::new(scope, &self.context.0).map(Arc::new), Ok)?;
        fence.record(scope, stream)?;
        self.marks.lock().marks.insert(span.start, Mark { end: span.end, stream_id: id, fence });
        Ok(())
    }

    /// Takes the fences off `span`, and calls `pass` for each, with the id of its stream.
    pub(in crate::pool) fn lift(&self, span: Span, mut pass: impl FnMut(&Fence, u64)) {
        while let Some(Mark { stream_id, mut fence, .. }) = { self.marks.lock().cut_last(span) } {
            pass(&fence, stream_id);
            let mut marks = self.marks.lock();
            if marks.spare.len() < MAX_SPARE && Arc::get_mut(&mut fence).is_some() {
                marks.spare.push(fence);
            }
        }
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
