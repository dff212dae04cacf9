use super::checked::Checked;
use super::rule::Rule;
use super::{Registers, Unwinder};
use core::ffi::{c_int, c_void};
use core::hint::black_box;

fn unwinder() -> Box<Unwinder> {
    // SAFETY: it is valid when zeroed.
    unsafe { Box::new_zeroed().assume_init() }
}

/// The callers' return addresses by our unwinder, and by the C library's.
#[inline(never)]
fn both(unwinder: &mut Unwinder) -> [Vec<usize>; 2] {
    let (mut ours, mut theirs) = (Vec::new(), [core::ptr::null_mut(); 200]);
    unwinder.walk(Registers::here(), |address| {
        ours.push(address);
        true
    });
    // SAFETY: there is room for that many.
    let count = unsafe { libc::backtrace(theirs.as_mut_ptr(), theirs.len() as c_int) };
    [
        ours[1..].to_vec(),
        theirs[1..count as usize].iter().map(|address| address.addr()).filter(|&address| address != 0).collect(),
    ]
}

/// Its frames are large, and need more alignment than a stack has.
#[inline(never)]
fn nested(depth: usize, unwinder: &mut Unwinder) -> [Vec<usize>; 2] {
    #[repr(align(256))]
    struct Aligned([u8; 3000]);
    let local = Aligned([depth as u8; _]);
    black_box(&local.0);
    black_box(if depth == 0 { both(unwinder) } else { nested(depth - 1, unwinder) })
}

#[test]
fn stacks_are_those_of_the_c_library_also_from_the_cache() {
    let mut unwinder = unwinder();
    for depth in [0, 40, 40] {
        let [ours, theirs] = nested(depth, &mut unwinder);
        assert!(ours.len() > depth + 3);
        assert_eq!(ours, theirs);
    }
}

#[test]
fn a_stack_leads_through_another_file() {
    extern "C" fn compare(first: *const c_void, _: *const c_void) -> c_int {
        // SAFETY: both items point to the test's result.
        unsafe { **first.cast::<*mut [Vec<usize>; 2]>() = both(&mut unwinder()) };
        0
    }
    let mut stacks = [Vec::<usize>::new(), Vec::new()];
    let mut items = [&raw mut stacks; 2];
    // SAFETY: there are two items of that size.
    unsafe { libc::qsort(items.as_mut_ptr().cast(), 2, size_of::<usize>(), Some(compare)) };
    assert!(stacks[0].len() > 4 && stacks[0] == stacks[1], "{stacks:x?}");
}

#[test]
fn junk_on_the_stack_ends_the_walk_without_a_fault() {
    let (mut unwinder, mut random) = (unwinder(), fastrand::Rng::with_seed(1));
    let [real, _] = nested(3, &mut unwinder);
    let (mut stack, mut longest) = (vec![0; 4096], 0);
    let start = stack.as_ptr().addr();
    for _ in 0..300 {
        let mut word = || match random.u8(..12) {
            0 => random.usize(..),
            1 => random.usize(..8192),
            2 => usize::MAX - random.usize(..64),
            3 => start + random.usize(..40_000),
            4 => real[random.usize(..real.len())] + random.usize(..300),
            // Where callers are found by the frame pointer, as on aarch64, a walk goes on only through these.
            5..9 => start + random.usize(..2048) * 16,
            _ => real[random.usize(..real.len())],
        };
        stack.fill_with(&mut word);
        let mut steps = 0;
        for [stack, frame] in [[start, start], [start, word()], [word(), word()]] {
            unwinder.walk(Registers { address: word(), stack, frame }, |_| {
                steps += 1;
                true
            });
        }
        longest = longest.max(steps);
    }
    assert!(longest > 3, "no walk went far enough to meet junk");
}

#[test]
fn tables_that_are_gone_or_damaged_give_no_caller() {
    let mut random = fastrand::Rng::with_seed(2);
    let thread = crate::memory::this_thread();
    for _ in 0..300 {
        // A header with the usual encodings, and then anything.
        let bytes: Vec<_> =
            [1, 0x1b, 3, 0x3b].into_iter().chain((0..4000).map(|_| random.u8(..) & random.u8(..))).collect();
        for tables in [0, 4096, usize::MAX - 3, bytes.as_ptr().addr()] {
            let rule = Rule::read(&Checked::new(thread), tables, random.usize(..));
            assert!(rule.is_code() && rule.caller(Registers::here(), Some).is_none());
        }
    }
}
