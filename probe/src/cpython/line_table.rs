//! The tables in which CPython keeps the line of each instruction.

/// The distance from the function's first line to that of the instruction at `offset`, which is in bytes. An
/// instruction with no line of its own gets that of the one before.
pub(super) fn line_distance(minor_version: u32, table: impl Iterator<Item = u8>, offset: usize) -> i64 {
    if minor_version >= 11 { in_locations(table, offset) } else { in_pairs(table, offset, minor_version == 10) }
}

/// Pairs of a length of code and a change of line. The change comes before that code in 3.10, and after it earlier.
fn in_pairs(mut table: impl Iterator<Item = u8>, offset: usize, changes_first: bool) -> i64 {
    let (mut end, mut line) = (0, 0);
    while let Some((len, change)) = table.next().zip(table.next()) {
        let change = if changes_first && change == 0x80 { 0 } else { i64::from(change as i8) };
        end += usize::from(len);
        if end > offset {
            return if changes_first { line + change } else { line };
        }
        line += change;
    }
    line
}

/// Entries whose first byte, and no other, has its top bit set. It holds the entry's form and its length of code.
fn in_locations(mut table: impl Iterator<Item = u8>, offset: usize) -> i64 {
    let (mut end, mut line) = (0, 0);
    while let Some(first) = table.find(|byte| byte & 0x80 != 0) {
        line += match first >> 3 & 15 {
            form @ 10..=12 => i64::from(form - 10),
            13 | 14 => signed_number(&mut table),
            _ => 0,
        };
        end += 2 * usize::from((first & 7) + 1);
        if end > offset {
            break;
        }
    }
    line
}

/// Six bits to a byte, lowest first, with the sign in the lowest of all.
fn signed_number(table: impl Iterator<Item = u8>) -> i64 {
    let mut number = 0;
    for (shift, byte) in (0..36).step_by(6).zip(table) {
        number |= i64::from(byte & 63) << shift;
        if byte & 64 == 0 {
            break;
        }
    }
    if number & 1 == 0 { number >> 1 } else { -(number >> 1) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_form_gives_its_lines() {
        let lines =
            |minor, table: &[u8]| [0, 2, 4, 6].map(|offset| line_distance(minor, table.iter().copied(), offset));
        assert_eq!(lines(9, &[0, 1, 4, 100, 2, 0xfe]), [1, 1, 101, 99]);
        assert_eq!(lines(10, &[4, 1, 2, 0x80, 2, 0xff]), [1, 1, 1, 0]);
        assert_eq!(lines(11, &[0xd8, 0, 4, 0xe9, 0x48, 3, 0xf0, 5, 0, 1, 1]), [1, 101, 101, 99]);
    }
}
