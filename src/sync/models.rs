//! loom models of `handover`. With any of its orderings weakened, loom finds a race on the cell.

use super::{Published, Status, TryLock};
use loom::cell::UnsafeCell;
use std::sync::Arc;

/// One thread writes a cell and then calls `give`. The other reads the cell if `take` says that it may.
fn hands_over<T: 'static>(new: fn() -> T, give: fn(&T), take: fn(&T) -> bool) {
    loom::model(move || {
        let shared = std::rc::Rc::new((new(), UnsafeCell::new(0)));
        let theirs = shared.clone();
        let giver = loom::thread::spawn(move || {
            // SAFETY: loom checks the access.
            theirs.1.with_mut(|value| unsafe { *value = 1 });
            give(&theirs.0);
        });
        if take(&shared.0) {
            // SAFETY: as above.
            assert_eq!(shared.1.with(|value| unsafe { *value }), 1);
        }
        giver.join().unwrap();
    });
}

#[test]
fn a_status_orders_what_came_before_it() {
    hands_over(Status::new, |status| status.set(1), |status| status.get() == 1);
    hands_over(Status::new, |status| _ = status.replace(0, 1), |status| status.replace(1, 2));
}

#[test]
fn a_published_pointer_orders_what_came_before_it() {
    const SOME: *mut u8 = core::ptr::dangling_mut();
    hands_over(Published::new, |pointer| pointer.set(SOME), |pointer| pointer.get() == SOME);
    hands_over(
        Published::new,
        |pointer| _ = pointer.replace(core::ptr::null_mut(), SOME),
        |pointer| pointer.get() == SOME,
    );
}

#[test]
fn a_try_lock_excludes() {
    loom::model(|| {
        let count = Arc::new(TryLock::new(0));
        let add = |count: &TryLock<usize>| usize::from(count.try_with(|count| *count += 1).is_some());
        let theirs = count.clone();
        let other = loom::thread::spawn(move || add(&theirs));
        let added = add(&count) + other.join().unwrap();
        assert!(added > 0 && count.try_with(|count| *count) == Some(added));
    });
}
