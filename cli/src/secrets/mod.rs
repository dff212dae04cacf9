//! Keeping a job's secrets out of reports, recordings and metrics.

mod arguments;
mod source;

pub use arguments::without_arguments;
pub use source::masked;
