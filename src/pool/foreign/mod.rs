//! Memory for other libraries, which use it by its address and tell us nothing of their copies. For the wheel.

pub mod allocator;
mod children;
mod lender;
mod loan;

pub use crate::cuda::{begin_capture, end_capture};
pub use lender::{Kind, Lender};
pub use loan::Loan;
