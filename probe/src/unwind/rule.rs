//! How to get from one call's registers to its caller's, and reading that from a file's `.eh_frame`.

use super::checked::{Section, Tables};
use super::registers::{ADDRESS_BITS, FRAME_POINTER, RETURN_ADDRESS, Registers, STACK_POINTER};
use gimli::{BaseAddresses, CfaRule, EhFrame, EhFrameHdr, Operation, Register, RegisterRule, UnwindContext};
use gimli::{UnwindContextStorage, UnwindExpression, UnwindSection, UnwindTableRow};

/// What an offset counts from.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
enum Base {
    /// The value cannot be had. For the frame pointer it means that the function has left it alone.
    Unknown = 0,
    StackPointer,
    FramePointer,
    /// The caller's stack pointer, which DWARF calls the canonical frame address.
    CallersStack,
}

/// One of the caller's registers: a sum, or the word at that address.
#[derive(Clone, Copy)]
struct Value {
    base: Base,
    is_stored: bool,
    offset: i32,
}

/// When zeroed, it is [`Self::NO_CODE`].
#[derive(Clone, Copy)]
pub(super) struct Rule {
    is_code: bool,
    stack: Value,
    address: Value,
    frame: Value,
}

/// Room for the registers that a function saves, with no allocation.
struct OnStack;

impl UnwindContextStorage<usize> for OnStack {
    type Rules = [(Register, RegisterRule<usize>); 32];
    type Stack = [UnwindTableRow<usize, Self>; 4];
}

impl Value {
    const UNKNOWN: Self = Self { base: Base::Unknown, is_stored: false, offset: 0 };

    fn of_register(register: Register, offset: i64, is_stored: bool) -> Option<Self> {
        let base = match register {
            STACK_POINTER => Base::StackPointer,
            FRAME_POINTER => Base::FramePointer,
            _ => return None,
        };
        Some(Self { base, is_stored, offset: offset.try_into().ok()? })
    }

    /// Only a register and an offset, with a load or without. That is what compilers write for a function that aligns its
    /// stack, and glibc for a signal's frame.
    fn of_expression(expression: UnwindExpression<usize>, frames: &EhFrame<Section<'_>>) -> Option<Self> {
        let encoding = gimli::Encoding { address_size: 8, format: gimli::Format::Dwarf32, version: 4 };
        let mut operations = expression.get(frames).ok()?.operations(encoding);
        let Operation::RegisterOffset { register, offset, .. } = operations.next().ok()?? else { return None };
        let is_stored = match operations.next().ok()? {
            None => false,
            Some(Operation::Deref { size: 8, .. }) if operations.next().ok()?.is_none() => true,
            Some(_) => return None,
        };
        Self::of_register(register, offset, is_stored)
    }

    fn of_saved(rule: Option<RegisterRule<usize>>, frames: &EhFrame<Section<'_>>) -> Option<Self> {
        let place = match rule? {
            RegisterRule::Offset(offset) => {
                Self { base: Base::CallersStack, is_stored: false, offset: offset.try_into().ok()? }
            }
            RegisterRule::Expression(expression) => Self::of_expression(expression, frames)?,
            _ => return None,
        };
        (!place.is_stored).then_some(Self { is_stored: true, ..place })
    }
}

impl Rule {
    /// For an address that lies in no loaded file's code.
    pub(super) const NO_CODE: Self =
        Self { is_code: false, stack: Value::UNKNOWN, address: Value::UNKNOWN, frame: Value::UNKNOWN };

    /// For the code at `address`, in a file whose `.eh_frame_hdr` is at `tables`.
    #[inline(never)]
    pub(super) fn read(memory: &Tables, tables: usize, address: usize) -> Self {
        Self::look_up(memory, tables, address as u64).unwrap_or(Self { is_code: true, ..Self::NO_CODE })
    }

    fn look_up(memory: &Tables, tables: usize, address: u64) -> Option<Self> {
        let bases = BaseAddresses::default().set_eh_frame_hdr(tables as u64);
        let header = EhFrameHdr::from(Section::at(memory, tables)).parse(&bases, 8).ok()?;
        let start = header.eh_frame_ptr().direct().ok()?;
        let (bases, mut frames) = (bases.set_eh_frame(start), EhFrame::from(Section::at(memory, start as usize)));
        if cfg!(target_arch = "aarch64") {
            frames.set_vendor(gimli::Vendor::AArch64);
        }
        let entry = header.table()?.lookup(address, &bases).ok()?.direct().ok()?.checked_sub(start)?;
        let entry = frames.fde_from_offset(&bases, (entry as usize).into(), EhFrame::cie_from_offset).ok()?;
        let mut context = UnwindContext::<usize, OnStack>::new_in();
        let row = entry.unwind_info_for_address(&frames, &bases, &mut context, address).ok()?;
        let stack = match *row.cfa() {
            CfaRule::RegisterAndOffset { register, offset } => Value::of_register(register, offset, false),
            CfaRule::Expression(expression) => Value::of_expression(expression, &frames),
        };
        let saved = |register| Value::of_saved(row.register(register), &frames);
        Some(Self {
            is_code: true,
            stack: stack?,
            address: saved(RETURN_ADDRESS)?,
            frame: saved(FRAME_POINTER).unwrap_or(Value::UNKNOWN),
        })
    }

    pub(super) fn is_code(&self) -> bool {
        self.is_code
    }

    /// `None` at the outermost call, and where `read` cannot give a word of the stack.
    pub(super) fn caller(&self, registers: Registers, read: impl Fn(usize) -> Option<usize>) -> Option<Registers> {
        let get = |value: Value, callers_stack: usize| {
            let base = match value.base {
                Base::Unknown => return None,
                Base::StackPointer => registers.stack,
                Base::FramePointer => registers.frame,
                Base::CallersStack => callers_stack,
            };
            let sum = base.checked_add_signed(value.offset as isize)?;
            if value.is_stored { read(sum) } else { Some(sum) }
        };
        let stack = get(self.stack, 0)?;
        let frame = if self.frame.base == Base::Unknown { registers.frame } else { get(self.frame, stack)? };
        Some(Registers { address: get(self.address, stack)? & ADDRESS_BITS, stack, frame })
    }
}
