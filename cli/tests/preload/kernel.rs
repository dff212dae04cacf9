//! Limits, mappings, and blocks whose pages the program has changed.

use crate::support::*;
use procfs::process::{MMPermissions, Process, VmFlags};
use rustix::process::Resource;

const ROOM: usize = 400 * MIB;

fn mapping_count() -> usize {
    Process::myself().unwrap().maps().unwrap().len()
}

/// Fills the room with each size in turn, which needs the addresses that the one before left idle.
fn exhaust_and_recover(resource: Resource, used_kib: u64) {
    let kept = SIZES.map(Block::new);
    let mut taken = Vec::with_capacity(ROOM / 2000);
    limit(resource, Some(used_kib * 1024 + ROOM as u64));
    for size in [7 * MIB, 2000, 100 * MIB, 70 * KIB] {
        set_errno(0);
        taken.extend(std::iter::repeat_with(|| c!(malloc(size))).take_while(|block| !block.is_null()));
        let (error, total) = (errno(), taken.len() * size);
        taken.drain(..).for_each(|block| c!(free(block)));
        assert!(error == libc::ENOMEM && (ROOM * 2 / 3..ROOM).contains(&total), "{total} bytes of {size}");
        kept.iter().for_each(Block::check);
    }
    churn(300, 22);
}

cases! {
    fn out_of_address_space() {
        exhaust_and_recover(Resource::As, status().vmsize.unwrap());
    }

    /// This limit counts as `vm.overcommit_memory=2` does.
    fn out_of_committable_memory() {
        exhaust_and_recover(Resource::Data, status().vmdata.unwrap());
    }

    fn out_of_mappings() {
        let most = procfs::sys::vm::max_map_count().unwrap() as usize;
        if most > 2_000_000 {
            skip("the limit on mappings is too high to reach");
        }
        let mut blocks = [fill(60 * MIB, 9 * MIB), fill(20 * MIB, 90 * KIB)];
        blocks.iter_mut().for_each(|blocks| blocks.retain(|_| fastrand::bool()));
        let (page, mut tried) = (procfs::page_size() as usize, Vec::with_capacity(1000));
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        let striped = c!(mmap(std::ptr::null_mut(), 2 * most * page, libc::PROT_NONE, flags, -1, 0));
        let stripe = |index: usize| c!(mprotect(striped.wrapping_byte_add(2 * index * page), page, libc::PROT_READ));
        assert!((0..most).any(|index| stripe(index) != 0));
        blocks[0].iter_mut().for_each(|block| _ = block.reserve(3 * block.len));
        for size in SIZES.into_iter().cycle().take(90) {
            let block = c!(malloc(size));
            if block.is_null() { assert_eq!(errno(), libc::ENOMEM) } else { tried.push(Block::adopt(block, size)) }
        }
        drop(tried);
        c!(malloc_trim(0));
        c!(munmap(striped, 2 * most * page));
        churn(300, 24);
    }

    fn addresses_go_back_with_the_pages() {
        let before = status().vmsize.unwrap();
        c!(free(c!(malloc(2000 * MIB))));
        eventually("the addresses were unmapped", || status().vmsize.unwrap() < before + 128 * 1024);
    }

    fn mappings_level_off_and_heal() {
        let before = mapping_count();
        let mut blocks = vec![std::ptr::null_mut(); 200];
        for _ in 0..10_000 {
            let block = &mut blocks[fastrand::usize(..200)];
            *block = c!(realloc(*block, fastrand::usize(5 * MIB..64 * MIB)));
            assert!(!block.is_null());
            if fastrand::u8(..4) != 0 {
                c!(free(std::mem::take(block)));
            }
        }
        assert!(mapping_count() < 4000, "{} mappings", mapping_count());
        blocks.into_iter().for_each(|block| c!(free(block)));
        c!(malloc_trim(0));
        assert!(mapping_count() < before + 50, "{} mappings", mapping_count());
    }

    fn protection_and_advice_end_with_the_block() {
        for size in [2 * MIB, 7 * MIB, 40 * MIB] {
            let block = Block::new(size);
            let (start, len) = block.pages();
            for advice in [libc::MADV_WIPEONFORK, libc::MADV_DONTFORK, libc::MADV_DONTDUMP] {
                assert_eq!(c!(madvise(start, len, advice)), 0);
            }
            assert_eq!(c!(mprotect(start, len, libc::PROT_READ)), 0);
            drop(block);
            let maps = Process::myself().unwrap().smaps().unwrap();
            let map = maps.iter().find(|map| (map.address.0..map.address.1).contains(&(start.addr() as u64))).unwrap();
            assert!(map.perms.contains(MMPermissions::WRITE) && !map.extension.vm_flags.intersects(VmFlags::DC | VmFlags::DD));
            let reused = Block::new(size);
            in_child(|| reused.check());
        }
    }

    /// As NumPy does with its arrays.
    fn a_users_huge_pages_end_with_the_block() {
        let block = c!(malloc(64 * MIB));
        if c!(madvise(block, 64 * MIB, libc::MADV_HUGEPAGE)) != 0 {
            skip("no transparent huge pages");
        }
        c!(free(block));
        let maps = Process::myself().unwrap().smaps().unwrap();
        let mut of_block = maps.iter().filter(|map| map.address.0 < (block.addr() + 64 * MIB) as u64 && map.address.1 > block.addr() as u64);
        assert!(!of_block.any(|map| map.extension.vm_flags.contains(VmFlags::HG)));
    }

    fn locked_pages_are_cleared_and_released() {
        for is_trimmed in [false, true] {
            let block = Block::new(4 * MIB);
            if c!(mlock(block.pages().0, block.pages().1)) != 0 {
                skip("cannot lock 4 MiB");
            }
            drop(block);
            if is_trimmed {
                c!(malloc_trim(0));
                assert_eq!(status().vmlck, Some(0));
            }
            Block::zeroed(5 * MIB);
        }
    }
}
