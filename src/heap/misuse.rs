//! Ending the process for a `free` that is known to be wrong.

use crate::os::fatal;
use crate::space::BadFree;

#[cold]
pub(super) fn no_block(address: usize) -> ! {
    fatal(format_args!("double free, or a pointer into the middle of a block: {address:#x}"))
}

#[cold]
pub(super) fn bad_free(why: BadFree, address: usize) -> ! {
    match why {
        BadFree::AlreadyFree => fatal(format_args!("double free of {address:#x}")),
        BadFree::NotABlock => fatal(format_args!("invalid pointer into the middle of a block: {address:#x}")),
    }
}
