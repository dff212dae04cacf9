//! Memory for other libraries, which use it by its address and tell us nothing of their copies. For the wheel.

pub mod allocator;
mod heirs;
mod lender;
mod loan;

pub use lender::{Kind, Lender};
pub use loan::Loan;
