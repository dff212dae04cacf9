//! Where each version of CPython keeps what an object refers to. Offsets are in bytes, and come from CPython's headers.

/// In every object.
pub const TYPE: u64 = 8;
pub const SIZE: u64 = 16;

/// In a type.
pub mod of_type {
    pub const NAME: u64 = 24;
    pub const BASIC_SIZE: u64 = 32;
    pub const ITEM_SIZE: u64 = 40;
    pub const FLAGS: u64 = 168;
    pub const WEAK_LIST_OFFSET: u64 = 208;
    pub const MEMBERS: u64 = 240;
    pub const BASE: u64 = 256;
    pub const DICT_OFFSET: u64 = 288;
}

/// In a type's flags.
pub mod flag {
    pub const INLINE_VALUES: u64 = 1 << 2;
    pub const MANAGED_DICT: u64 = 1 << 4;
    pub const HEAP_TYPE: u64 = 1 << 9;
    pub const COLLECTED: u64 = 1 << 14;
    pub const EXCEPTION: u64 = 1 << 30;
    pub const METATYPE: u64 = 1 << 31;
}

#[derive(Clone, Copy)]
pub struct Layout {
    pub minor_version: u32,
    /// In a class: the keys that its instances share.
    pub shared_keys: u64,
    pub tuple_items: u64,
    /// In the interpreter's frame, which up to 3.10 is the frame object.
    pub locals: u64,
    /// In a frame object and in a generator: where the interpreter's frame lies, from 3.11.
    pub frame_in_object: u64,
    pub frame_in_generator: u64,
    /// The state of a generator whose frame is gone.
    pub cleared: u8,
    /// In a code object.
    pub stack_size: u64,
    pub local_names: &'static [u64],
}

impl Layout {
    /// Later versions are tried with the last known layout.
    pub fn of(minor_version: u32) -> Option<Self> {
        let latest = Self {
            minor_version,
            shared_keys: 888,
            tuple_items: 32,
            locals: 80,
            frame_in_object: 72,
            frame_in_generator: 72,
            cleared: 5,
            stack_size: 64,
            local_names: &[96],
        };
        let of_14 = Self { shared_keys: 880, cleared: 4, ..latest };
        let of_13 = Self { tuple_items: 24, locals: 72, frame_in_object: 64, ..of_14 };
        let of_12 = Self { frame_in_object: 48, ..of_13 };
        let of_11 = Self { shared_keys: 872, frame_in_generator: 80, stack_size: 68, ..of_12 };
        Some(match minor_version {
            ..10 => return None,
            10 => Self { locals: 352, stack_size: 32, local_names: &[72, 88, 80], ..of_11 },
            11 => of_11,
            12 => of_12,
            13 => of_13,
            14 => of_14,
            _ => latest,
        })
    }
}
