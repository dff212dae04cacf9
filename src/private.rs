//! What millpond's own crates use of this one. They are released in step with it, and none of this is part of its API.

/// The calls that `libmillpond.so` is made of.
pub mod heap {
    pub use crate::heap::process::changes::{HOOKED, Next, hook, promise_to_report_changes};
    pub use crate::heap::process::helper::stop_helper;
    pub use crate::heap::process::{
        Slot, alloc_cached, alloc_slow, cleared, free_cached, free_cached_sized, free_slow, realloc,
    };
    pub use crate::heap::process::{owns, register_fork_handlers, trim_if_worth_it, trim_with, usable_size};
    pub use crate::heap::{map::MAP_LAYOUT, process::live_bytes};
    pub use crate::space::classes::{MAX_SMALL, MIN_ALIGN, index_for, slab_geometry};
}

/// Where the heap and the pools meet the sampler.
pub mod sampling {
    pub use crate::heap::process::sampled::{Samples, alloc_picked, forget_sample, realloc_sampled};
    pub use crate::sampling::{Pick, Resource, Sampler};
}

/// Snapshots as words.
pub mod layout {
    pub use crate::layout::{STATS_WORDS, sizes_from_words, stats_from_words, stats_to_words, usage_from_words};
}

/// The writing side of the boards, and the layout of counters and marks.
pub mod watch {
    pub use crate::os::board::{BOARD_NAME, Board, create_board_file};
    pub use crate::watch::{
        COUNTER_WORDS, COUNTERS, Counters, HeapPlaces, MARK, MAX_LABEL, Origin, address, checksum, open,
    };
}

/// What the command's governor shares with the heaps that it steers.
pub mod limit {
    pub use crate::heap::process::check_spill_folder;
    pub use crate::limit::{CgroupLimit, Cgroups, Disk, JobBoard, JobSlot, MAX_PAUSE, Notice, Unwritten};
    pub use crate::os::spill::failure::LOST_DATA_STATUS;
}

/// The `MILLPOND_*` variables, and sizes as users write them.
pub mod settings {
    pub use crate::settings::{JOB_BOARD, SETTINGS, SIZE_FORMS, WATCHER};
    pub use crate::settings::{is_mistaken, is_watched, load_settings, may_spill, parse_size};
}

/// Calls that are safe inside `malloc`.
pub mod system {
    pub use crate::os::{fatal, memory::page_size, now_ms, stack::run_on_stack};
    pub use crate::sync::keeping_errno;
}

/// What the wheel needs to lend pools' memory to other libraries.
#[cfg(feature = "cuda")]
pub mod lending {
    pub use crate::cuda::{Context, Fence, Scope, Stream, stream_id};
    pub use crate::os::thread::{set_name as set_thread_name, spawn as spawn_thread};
    pub use crate::os::{Generation, process::on_fork};
    pub use crate::pool::raw::{DeviceTuning, DeviceWork, PER_THREAD, Pinner, Quota, RawBlock, RawDevice, Unfinished};
    pub use crate::pool::raw::{add_stats, error, pinned_in_place};
    pub use crate::sync::Mutex;
}

#[cfg(fuzzing)]
pub use crate::{heap::tests::fuzz::fuzz_heap, pool::tests::fuzz::fuzz_pool};
