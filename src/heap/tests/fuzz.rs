//! A fuzzer's bytes as calls on a heap.

use super::twin::{ACTS, UNITS};
use super::world::{self, Call};
use crate::heap::policy::AGE;

/// Up to 2^`most_bits`, with each doubling as likely as the next.
fn magnitude(bits: u8, fraction: u8, most_bits: u8) -> usize {
    let top = 1usize << (bits % (most_bits + 1));
    top - top / 2 * usize::from(fraction) / 256
}

fn call([kind, a, b, c]: [u8; 4], with_children: bool) -> (usize, Call) {
    let size = magnitude(a, b, if a == u8::MAX { 30 } else { 24 }).max(usize::from(a == u8::MAX) << (24 + c % 7));
    let call = match kind / 3 % 25 {
        0..=3 => Call::Alloc { size, align: 1 << if c < 128 { 4 } else { c / 2 % 31 }, zeroed: c % 2 == 1 },
        4 => {
            let (size, keep) = (magnitude(a, b, 14) * 16, 4 << (c % 7));
            Call::Burst { size, count: (1 << (c / 8 % 12)).min((8 << 20) / size), keep }
        }
        5 => Call::Churn(magnitude(a, b, 8) << 14),
        6..=8 => Call::Free(c.into()),
        9 | 10 => Call::Resize(c.into(), size),
        11 => Call::Wait((1 + c % AGE).into()),
        12 => Call::WorkAhead,
        13 => Call::Trim,
        14 => Call::ThreadExit,
        15 => Call::Reserve(size.min(64 << 20), 1 + usize::from(c % 6)),
        16 => Call::ChangeArena,
        17 if c % 2 == 0 => Call::SwitchHelper,
        17 => Call::Pace(1 << (c / 2 % 24)),
        18 => Call::Limit([0, 1, magnitude(a, b, 8) << 20][usize::from(c % 3)]),
        19..=22 => {
            let [first, units] = [a, b].map(|byte| usize::from(byte) % UNITS);
            Call::Change { first, units: units + 1, act: ACTS[usize::from(c) % ACTS.len()] }
        }
        23 => Call::FreeChanged,
        _ if with_children && c % 2 == 1 => Call::ForkAsChild,
        _ => Call::ForkAsParent,
    };
    (usize::from(kind % 3), call)
}

/// The first two bytes say which system calls fail, and each four after them are a call.
pub fn fuzz_heap(bytes: &[u8]) {
    let [percent, seed, rest @ ..] = bytes else { return };
    let has_faults = (1..60).contains(percent);
    let calls: Vec<_> = rest.as_chunks().0.iter().take(64).map(|&bytes| call(bytes, has_faults)).collect();
    if has_faults { world::run_with_faults(&calls, (*seed).into(), (*percent).into()) } else { world::run(&calls) }
}
