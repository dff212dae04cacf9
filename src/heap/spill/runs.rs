//! What lies under each page of a range, as far as spilling is concerned.

use crate::heap::map::{MAP, SEALED, SPILLED};
use crate::os::Span;
use crate::os::backing::CHUNK;
use crate::os::spill::Traits;
use crate::space::GRANULE;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum View {
    Shared,
    /// Its file may still hold old contents, which other processes may need.
    Private,
    /// It lies among a file's addresses, but is mapped from elsewhere.
    Replaced,
    /// It has nothing to do with any file.
    Outside,
}

/// Pages in a row that are all alike. They lie in one file, or in none.
#[derive(Clone, Copy)]
pub(super) struct Run {
    pub(super) span: Span,
    pub(super) view: View,
    pub(super) traits: Traits,
    pub(super) is_sealed: bool,
}

impl Run {
    /// The one that starts at `address` and ends with its granule or, where the map allows, its chunk.
    fn at(address: usize) -> Self {
        let (owner, known) = (MAP.owner(address), MAP.traits(address));
        let (is_spilled, traits) = (matches!(owner, SPILLED | SEALED), known.unwrap_or_default());
        let view = match owner {
            _ if !is_spilled => View::Outside,
            _ if traits.has(Traits::REPLACED) => View::Replaced,
            SPILLED if !traits.has(Traits::PRIVATE) => View::Shared,
            _ => View::Private,
        };
        let end = (address + 1).next_multiple_of(if is_spilled && known.is_some() { GRANULE } else { CHUNK });
        Self { span: Span { start: address, end }, view, traits, is_sealed: owner == SEALED }
    }

    pub(super) fn is_on_file(&self) -> bool {
        matches!(self.view, View::Shared | View::Private)
    }

    /// Sets the traits in `mask` to `bits`.
    pub(super) fn change(&self, mask: u8, bits: u8) {
        let traits = Traits(self.traits.0 & !mask | bits);
        if self.view != View::Outside && traits != self.traits {
            MAP.set_traits(self.span, traits);
        }
    }
}

/// Each is found only when it is asked for, so the caller may change the earlier ones.
pub(super) fn runs(mut rest: Span) -> impl Iterator<Item = Run> {
    core::iter::from_fn(move || {
        let mut run = (!rest.is_empty()).then(|| Run::at(rest.start))?;
        while run.span.end < rest.end
            && let next = Run::at(run.span.end)
            && (next.view, next.traits, next.is_sealed) == (run.view, run.traits, run.is_sealed)
        {
            run.span.end = next.span.end;
        }
        run.span.end = run.span.end.min(rest.end);
        rest.start = run.span.end;
        Some(run)
    })
}
