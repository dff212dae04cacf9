//! How much of a disk a job's spill files may take. It is pure.

/// With a limit of its own, a job leaves a fiftieth of the disk for its output, but no more than this.
const MOST_LEFT_FREE: usize = 256 << 20;

/// A spill folder's disk, and a job's files on it.
#[derive(Clone, Copy)]
pub struct Disk {
    /// Its size.
    pub bytes: usize,
    /// What is free on it.
    pub free: usize,
    /// The bound that the user has set for the files, or 0.
    pub limit: usize,
    /// The blocks in the files.
    pub held: usize,
    /// The part of those that has yet to take its space.
    pub unwritten: usize,
}

impl Disk {
    /// Below 0 when too much is taken. The kubelet evicts other pods when 10 to 15% is left.
    pub(crate) fn room_on_disk(&self) -> isize {
        let left_free = if self.limit == 0 { self.bytes / 5 } else { (self.bytes / 50).min(MOST_LEFT_FREE) };
        self.free.cast_signed() - (left_free + self.unwritten).cast_signed()
    }

    pub(crate) fn room_in_limit(&self) -> isize {
        if self.limit == 0 { isize::MAX } else { self.limit.cast_signed() - self.held.cast_signed() }
    }

    /// How much more may spill.
    pub fn room(&self) -> usize {
        self.room_on_disk().min(self.room_in_limit()).max(0).cast_unsigned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fifth_stays_free_unless_a_limit_is_set() {
        let disk = Disk { bytes: 1000, free: 500, limit: 0, held: 100, unwritten: 30 };
        let others = [Disk { free: 190, ..disk }, Disk { limit: 150, ..disk }, Disk { limit: 900, ..disk }];
        assert_eq!((disk.room(), others.map(|disk| disk.room())), (270, [0, 50, 450]));
    }
}
