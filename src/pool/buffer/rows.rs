//! A buffer in parts that threads own.

use super::Buffer;
use crate::os::Span;
use crate::sync::{Relaxed, plain::AtomicUsize};
use core::fmt;
use core::ops::{Deref, DerefMut};
use std::sync::Arc;

/// One row of a [`Buffer`], to be filled on any thread. See [`Buffer::into_rows`].
pub struct Row {
    batch: Arc<Batch>,
    /// No other row overlaps it, and nothing else reaches the buffer while there is a row.
    span: Span,
}

struct Batch {
    buffer: Buffer,
    unfinished: AtomicUsize,
}

impl Buffer {
    /// Splits it into rows of `row_len` bytes, of which the last may be shorter. They can go to threads or tasks that
    /// outlive the caller. Scoped threads and rayon need no more than `chunks_mut`.
    ///
    /// ```
    /// let pool = millpond::Pool::builder().host()?;
    /// let threads: Vec<_> = (0..).zip(pool.take(6)?.into_rows(2)).map(|(number, mut row)| {
    ///     std::thread::spawn(move || {
    ///         row.fill(number);
    ///         row.finish()
    ///     })
    /// }).collect();
    /// let batch = threads.into_iter().find_map(|thread| thread.join().unwrap()).unwrap();
    /// assert_eq!(*batch, [0, 0, 1, 1, 2, 2]);
    /// # Ok::<(), millpond::Error>(())
    /// ```
    ///
    /// # Panics
    /// If `row_len` is 0.
    pub fn into_rows(mut self, row_len: usize) -> Vec<Row> {
        let spans: Vec<_> = self.chunks_mut(row_len).map(|row| Span::at(row.as_ptr().addr(), row.len())).collect();
        let batch = Arc::new(Batch { buffer: self, unfinished: AtomicUsize::new(spans.len()) });
        spans.into_iter().map(|span| Row { batch: batch.clone(), span }).collect()
    }
}

impl Row {
    /// Says that this row is filled. The last row to finish returns the whole buffer.
    ///
    /// If any row is dropped instead, none does, and the buffer goes back to the pool.
    #[must_use = "the last row returns the buffer"]
    pub fn finish(self) -> Option<Buffer> {
        self.batch.unfinished.fetch_sub(1, Relaxed);
        let Batch { buffer, unfinished } = Arc::into_inner(self.batch)?;
        (unfinished.into_inner() == 0).then_some(buffer)
    }
}

impl Deref for Row {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: rule 1 (one holder). The span is this row's alone, and its copies ended before it was cut.
        unsafe { core::slice::from_raw_parts(self.span.as_ptr(), self.span.len()) }
    }
}

impl DerefMut for Row {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: rule 1 (one holder). The span is this row's alone, and its copies ended before it was cut.
        unsafe { core::slice::from_raw_parts_mut(self.span.as_ptr(), self.span.len()) }
    }
}

impl fmt::Debug for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Row").field("len", &self.span.len()).finish_non_exhaustive()
    }
}
