//! A range of addresses.

/// The addresses from `start` up to `end`, which is never below `start`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Span {
    pub(crate) start: usize,
    pub(crate) end: usize,
}

impl Span {
    pub(crate) const EMPTY: Self = Self { start: 0, end: 0 };

    pub(crate) const fn at(start: usize, len: usize) -> Self {
        Self { start, end: start + len }
    }

    /// Empty, at `start`, if `end` is not above it.
    pub(crate) fn between(start: usize, end: usize) -> Self {
        Self { start, end: end.max(start) }
    }

    pub(crate) fn len(self) -> usize {
        self.end - self.start
    }

    pub(crate) fn is_empty(self) -> bool {
        self.end == self.start
    }

    pub(crate) fn contains(self, address: usize) -> bool {
        self.start <= address && address < self.end
    }

    pub(crate) fn overlap(self, other: Self) -> Self {
        Self::between(self.start.max(other.start), self.end.min(other.end))
    }

    /// The parts below and above `other`. Either may be empty.
    pub(crate) fn around(self, other: Self) -> [Self; 2] {
        [Self::between(self.start, other.start.min(self.end)), Self::between(other.end.max(self.start), self.end)]
    }

    /// The whole units inside. `unit` is a power of two, here and below.
    pub(crate) fn inner(self, unit: usize) -> Self {
        Self::between((self.start + unit - 1) & !(unit - 1), self.end & !(unit - 1))
    }

    /// The whole units that it touches.
    pub(crate) fn outer(self, unit: usize) -> Self {
        Self { start: self.start & !(unit - 1), end: (self.end + unit - 1) & !(unit - 1) }
    }

    /// Cuts it at every multiple of `unit`.
    pub(crate) fn pieces(self, unit: usize) -> impl Iterator<Item = Self> {
        let mut rest = self;
        core::iter::from_fn(move || {
            let piece = Self { start: rest.start, end: rest.end.min((rest.start | (unit - 1)) + 1) };
            rest.start = piece.end;
            (!piece.is_empty()).then_some(piece)
        })
    }

    pub(crate) fn as_ptr<T>(self) -> *mut T {
        core::ptr::with_exposed_provenance_mut(self.start)
    }
}
