//! The C interface, and glibc's answers at its edges.

use crate::support::*;
use std::ffi::{CString, c_void};
use std::ptr::null_mut;

#[track_caller]
fn assert_no_memory(call: impl FnOnce() -> *mut c_void) {
    set_errno(0);
    assert_eq!((call(), errno()), (null_mut(), libc::ENOMEM));
}

fn live_bytes() -> usize {
    c!(mallinfo2()).uordblks
}

cases! {
    fn every_symbol_is_exported() {
        let plain = "malloc free calloc realloc memalign valloc pvalloc".split(' ');
        let others = "aligned_alloc posix_memalign malloc_usable_size reallocarray cfree free_sized free_aligned_sized \
                      malloc_trim mallopt mallinfo mallinfo2 malloc_stats malloc_info";
        let mut names: Vec<_> = plain.flat_map(|name| [name.to_owned(), format!("__libc_{name}")]).collect();
        names.extend(others.split(' ').map(str::to_owned));
        for align in ["", "St11align_val_t"] {
            for nothrow in ["", "RKSt9nothrow_t"] {
                names.extend(["nwm", "nam", "dlPv", "daPv"].map(|form| format!("_Z{form}{align}{nothrow}")));
            }
            names.extend(["dlPvm", "daPvm"].map(|form| format!("_Z{form}{align}")));
        }
        assert_eq!(names.len(), 47);
        for name in names {
            assert!(is_ours(&CString::new(&*name).unwrap()), "{name} is not the library's");
        }
    }

    fn zero_and_null() {
        let blocks = [c!(malloc(0)), c!(malloc(0)), c!(calloc(0, 9)), c!(realloc(null_mut(), 0)), c!(memalign(MIB, 0))];
        assert!((0..blocks.len()).all(|index| !blocks[index].is_null() && !blocks[..index].contains(&blocks[index])));
        c!(free(null_mut()));
        assert_eq!(c!(malloc_usable_size(null_mut())), 0);
        let round = || {
            assert!(SIZES.iter().all(|&size| c!(realloc(c!(malloc(size)), 0)).is_null()));
            live_bytes()
        };
        // The first may start the helper thread, for which glibc allocates.
        assert_eq!(round(), round());
    }

    fn impossible_sizes_leave_blocks_alone() {
        for size in [usize::MAX, usize::MAX - 4000, isize::MAX as usize, 1 << 48, 1 << 44] {
            assert_no_memory(|| c!(malloc(size)));
            assert_no_memory(|| c!(memalign(64, size)));
            assert_no_memory(|| c!(calloc(size, 1 << 20)));
            assert_eq!(c!(posix_memalign(&mut null_mut(), 1 << 20, size)), libc::ENOMEM);
            for block in SIZES.map(Block::new) {
                assert_no_memory(|| c!(realloc(block.start, size)));
                assert_no_memory(|| c!(reallocarray(block.start, 1 << 20, size)));
            }
        }
    }

    fn far_more_than_the_machine_is_refused() {
        if  std::fs::read("/proc/sys/vm/overcommit_memory").unwrap() == b"1\n" {
            skip("this kernel promises any amount");
        }
        assert_no_memory(|| c!(malloc(15 << 40)));
    }

    fn alignments() {
        assert!((0..5000).all(|size| Block::new(size).start.addr().is_multiple_of(16)));
        for align in [0, 4, 24] {
            assert_eq!(c!(posix_memalign(&mut null_mut(), align, 8)), libc::EINVAL);
        }
        for (asked, given) in [(0, 16), (48, 64), (4096, 4096), (9000, 16384), (1 << 30, 1 << 30)] {
            assert!(SIZES.iter().all(|&size| Block::adopt(c!(memalign(asked, size)), size).start.addr().is_multiple_of(given)));
        }
        assert_eq!((c!(memalign(usize::MAX, 8)), errno()), (null_mut(), libc::EINVAL));
        let page = procfs::page_size() as usize;
        for name in [c"valloc", c"pvalloc"] {
            // SAFETY: both have this type.
            let block = unsafe { symbol::<extern "C" fn(usize) -> *mut c_void>(name) }(page + 1);
            assert!(block.addr().is_multiple_of(page) && c!(malloc_usable_size(block)) > page);
            assert!(name == c"valloc" || c!(malloc_usable_size(block)) >= 2 * page);
        }
    }

    fn usable_bytes_survive_realloc() {
        for size in (0..26).map(|shift| (1 << shift) + 1) {
            let start = c!(malloc(size));
            let (mut block, _neighbour) = (Block::adopt(start, c!(malloc_usable_size(start))), Block::new(size));
            assert!(block.len >= size);
            block.resize(3 * size);
        }
    }

    fn sized_frees_free() {
        // Starting the helper thread allocates.
        burst();
        let before = live_bytes();
        for size in SIZES {
            // SAFETY: these are the functions' types, and the blocks are ours.
            unsafe {
                symbol::<extern "C" fn(*mut c_void)>(c"cfree")(c!(malloc(size)));
                symbol::<extern "C" fn(*mut c_void, usize)>(c"free_sized")(c!(malloc(size)), size);
                symbol::<extern "C" fn(*mut c_void, usize, usize)>(c"free_aligned_sized")(c!(aligned_alloc(8, size)), 8, size);
            }
        }
        assert_eq!(live_bytes(), before);
    }

    fn free_keeps_errno_when_its_calls_fail() {
        let blocks = SIZES.map(|size| fill(20 * MIB, size));
        refuse(libc::SYS_madvise, libc::EPERM);
        refuse(libc::SYS_mprotect, libc::EPERM);
        set_errno(libc::ERANGE);
        drop(blocks);
        assert_eq!(errno(), libc::ERANGE);
    }

    /// Its `malloc` can be reached only where its symbol table cannot be changed.
    fn glibcs_own_blocks_are_handed_back_to_it() {
        refuse(libc::SYS_mprotect, libc::EACCES);
        let glibc = c!(dlopen(c"libc.so.6".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD));
        // SAFETY: these are the functions' types.
        let (malloc, info): (extern "C" fn(usize) -> *mut c_void, extern "C" fn() -> libc::mallinfo2) =
            unsafe { std::mem::transmute((c!(dlsym(glibc, c"malloc".as_ptr())), c!(dlsym(glibc, c"mallinfo2".as_ptr())))) };
        let [mut kept, freed] = [(); 2].map(|()| SIZES.map(|size| Block::adopt(malloc(size), size)));
        assert!(info().uordblks + info().hblkhd > 18 * MIB);
        drop(freed);
        for block in &mut kept {
            assert!(c!(malloc_usable_size(block.start)) >= block.len);
            block.resize(2 * block.len);
        }
        assert!(info().uordblks + info().hblkhd < 16 * KIB);
    }

    fn control_calls_describe_this_heap() {
        let before = live_bytes();
        c!(malloc(5 * MIB));
        assert_eq!(live_bytes() - before, 5 * MIB);
        assert_eq!(c!(mallinfo()).uordblks as usize, live_bytes());
        assert_eq!(c!(mallopt(libc::M_ARENA_MAX, 1)), 1);

        let file = tempfile::NamedTempFile::new().unwrap();
        let stream = c!(fdopen(std::os::fd::AsRawFd::as_raw_fd(&file), c"w".as_ptr()));
        assert_eq!((c!(malloc_info(0, stream)), c!(malloc_info(1, stream)), c!(fflush(stream))), (0, -1, 0));
        in_child(|| {
            rustix::stdio::dup2_stderr(&file).unwrap();
            c!(malloc_stats());
        });
        let text = std::fs::read_to_string(&file).unwrap();
        assert!(text.starts_with("<malloc version=\"1\">") && text.contains("</malloc>\nmillpond:"), "{text}");
    }
}
