//! Memory for other libraries, which use it by its address and tell us nothing of their copies.

// The layers, bottom up. Each imports only from those before it.
mod all_devices;
mod children;

pub mod allocator;
mod loan;

mod lender;

pub use all_devices::{begin_capture, end_capture};
pub use lender::{Kind, Lender};
pub use loan::Loan;
