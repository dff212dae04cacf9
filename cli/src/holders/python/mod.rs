//! CPython's objects, read from outside. A wrong layout or an object that is being changed gives wrong words, never a crash.

// The layers, bottom up. Each imports only from those before it.
mod layout;
mod objects;

mod dicts;
mod frames;

mod links;
mod modules;
mod names;
mod views;

pub use frames::{Frame, TAGS};
pub use links::Link;
pub use names::Access;
pub use objects::{Kind, Object, Objects};
