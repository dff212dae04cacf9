//! A fuzzer's bytes as calls on a pool.

use super::steps::{Step, run};
use crate::pool::source::{Style, Traits};

fn len(bits: u8, value: u16) -> usize {
    (usize::from(value) << 8) >> (bits % 25)
}

fn step([kind, which, bits, low, high]: [u8; 5]) -> Step {
    let (which, len) = (usize::from(which), len(bits, u16::from_le_bytes([low, high])));
    match kind % 12 {
        0..=3 => Step::Take(len),
        4..=6 => Step::Drop(which),
        7 => Step::Shorten(which, len),
        8 => Step::Lengthen(which, len),
        9 => Step::Tick,
        10 => Step::Trim,
        _ => Step::Fail(u32::from(bits % 3)),
    }
}

/// The first five bytes choose the source and the budget, and each five after them are a call.
pub fn fuzz_pool(bytes: &[u8]) {
    let &[source, slack, bits, low, high, ref rest @ ..] = bytes else { return };
    let style = [Style::Movable, Style::Fixed, Style::Segmented][usize::from(source % 3)];
    let page = 1 << [12, 14, 16, 21, 22][usize::from(source / 3 % 5)];
    let (align, slack_percent) = (Traits::HOST_ALIGN, usize::from(slack % 40));
    let budget = if bits > 200 { 1 << 40 } else { 1 + 4 * len(bits, u16::from_le_bytes([low, high])) };
    let steps = rest.as_chunks().0.iter().take(150).copied().map(step).collect();
    run(Traits { style, page, align, slack_percent, slack_bytes: 1 << 20 }, budget, steps);
}
