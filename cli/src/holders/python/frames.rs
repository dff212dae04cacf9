//! The variables of running functions, and of those that a generator or a traceback keeps.

use super::layout::SIZE;
use super::objects::{Kind, Object, Objects};
use std::ops::Range;

/// From 3.14 the low bits of a frame's references are tags.
pub const TAGS: u64 = 3;
const MAX_THREADS: usize = 4096;
const MAX_DEPTH: usize = 2000;
const MAX_SLOTS: u64 = 1 << 12;

/// The interpreter's record of one call.
#[derive(Clone, Copy)]
pub struct Frame {
    pub address: u64,
    code: u64,
}

impl Objects<'_> {
    fn frame_at(&self, address: u64) -> Option<Frame> {
        let code = self.memory.field(address, self.python.layout().code as u64) & !TAGS;
        (self.type_of(code)?.address == self.python.code_type as u64).then_some(Frame { address, code })
    }

    /// The frames of all threads, each thread's outermost first.
    pub fn running_frames(&self) -> Vec<Frame> {
        let (layout, mut frames) = (self.python.layout(), Vec::new());
        // A thread's state begins with a pointer to the next newer one.
        let link = |offset: u64| move |&at: &u64| Some(self.memory.field(at, offset)).filter(|&next| next != 0);
        for thread in std::iter::successors(Some(self.python.main_thread as u64), link(0)).take(MAX_THREADS) {
            let innermost = layout.path.iter().try_fold(thread, |at, &offset| link(offset as u64)(&at));
            let (stack, first) = (std::iter::successors(innermost, link(layout.previous as u64)), frames.len());
            frames.extend(stack.take(MAX_DEPTH).filter_map(|address| self.frame_at(address)));
            frames[first..].reverse();
        }
        frames
    }

    /// The frame that a frame object or a generator owns.
    pub fn frame_in(&self, &Object { address, ref class, .. }: &Object) -> Option<Frame> {
        let (layout, has_frames_apart) = (self.layout, self.layout.minor_version >= 11);
        self.frame_at(match class.kind {
            Kind::Frame if !has_frames_apart => address,
            Kind::Frame => {
                Some(address + layout.frame_in_object).filter(|&own| self.memory.field(address, 24) == own)?
            }
            Kind::Generator if has_frames_apart => {
                let state = self.memory.byte(address + layout.frame_in_generator - 5);
                (state.cast_signed() < layout.cleared.cast_signed()).then_some(address + layout.frame_in_generator)?
            }
            _ => return None,
        })
    }

    fn name_tuples(&self, frame: Frame) -> impl Iterator<Item = u64> {
        self.layout.local_names.iter().map(move |&offset| self.memory.field(frame.code, offset))
    }

    /// The slots of its variables.
    pub fn locals(&self, frame: Frame) -> Range<u64> {
        let count: u64 = self.name_tuples(frame).map(|names| self.memory.field(names, SIZE).min(MAX_SLOTS)).sum();
        let first = frame.address + self.layout.locals;
        first..first + 8 * count
    }

    /// The slots for the values that a statement is working on. Those that are not in use keep old pointers.
    pub fn value_stack(&self, frame: Frame) -> Range<u64> {
        let (first, size) = (self.locals(frame).end, self.memory.half(frame.code + self.layout.stack_size));
        first..first + 8 * u64::from(size).min(MAX_SLOTS)
    }

    /// The slots that a frame uses while it is not running.
    pub fn slots_at_rest(&self, frame: Frame) -> Range<u64> {
        let (first, stack) = (frame.address + self.layout.locals, self.value_stack(frame));
        let end = match self.layout.minor_version {
            10 => stack.start + 8 * u64::from(self.memory.half(frame.address + 80)),
            11..14 => first + 8 * u64::from(self.memory.half(frame.address + 64)),
            _ => self.memory.field(frame.address, 64),
        };
        first..if (first..=stack.end).contains(&end) { end } else { stack.start }
    }

    pub fn local_name(&self, frame: Frame, slot: u64) -> Option<String> {
        let index = slot.checked_sub(self.locals(frame).start)? / 8;
        self.string(self.name_tuples(frame).flat_map(|names| self.tuple(names)).nth(index as usize)?)
    }

    /// The names of its function and of its file.
    pub fn function(&self, frame: Frame) -> Option<(String, String)> {
        let text = |offset: usize| self.string(self.memory.field(frame.code, offset as u64));
        let file = self.python.layout().file;
        Some((text(file + 8)?, text(file).unwrap_or_default()))
    }

    /// The name of the variable in a function's closure that has `count` cells.
    pub fn closure_name(&self, function: &Object, index: u64, count: u64) -> Option<String> {
        let code = self.memory.field(function.address, 48);
        let names: Vec<_> = self.name_tuples(Frame { address: 0, code }).flat_map(|names| self.tuple(names)).collect();
        self.string(*names.get((names.len() as u64 + index).checked_sub(count)? as usize)?)
    }
}
