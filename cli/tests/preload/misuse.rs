//! A bad `free` that is noticed ends the process with a line that names it.

use crate::support::*;

fn free_twice(size: usize) {
    let _neighbour = Block::new(size);
    let block = c!(malloc(size));
    c!(free(block));
    c!(free(block));
}

fn warm_up() {
    churn(2000, 10);
}

cases! {
    #[aborts_with("millpond: double free")]
    fn small_double_free_on_a_new_thread() {
        std::thread::spawn(|| free_twice(100)).join().unwrap();
    }

    #[aborts_with("millpond: double free")]
    fn small_double_free_into_the_cache() {
        warm_up();
        free_twice(100);
    }

    #[aborts_with("millpond: double free")]
    fn small_double_free_with_others_between() {
        warm_up();
        let [first, second] = [c!(malloc(100)), c!(malloc(100))];
        [first, second, first].into_iter().for_each(|block| c!(free(block)));
        c!(malloc_trim(0));
    }

    #[aborts_with("millpond: double free")]
    fn medium_double_free() {
        free_twice(100 * KIB);
    }

    #[aborts_with("millpond: double free")]
    fn double_free_after_the_addresses_went_back() {
        let (_below, block) = (c!(malloc(8 * MIB)), c!(memalign(4 * MIB, 200 * MIB)));
        c!(free(block));
        c!(malloc_trim(0));
        c!(free(block));
    }

    #[aborts_with("into the middle of a block")]
    fn free_inside_a_small_block() {
        c!(free(c!(malloc(1000)).wrapping_byte_add(16)));
        c!(malloc_trim(0));
    }

    #[aborts_with("into the middle of a block")]
    fn free_inside_a_large_blocks_first_page() {
        c!(free(c!(malloc(MIB)).wrapping_byte_add(64)));
    }

    #[aborts_with("into the middle of a block")]
    fn realloc_inside_a_large_block() {
        c!(realloc(c!(malloc(MIB)).wrapping_byte_add(64 * KIB), 2 * MIB));
    }
}
