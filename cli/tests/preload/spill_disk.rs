//! What spilling takes of the disk, and what happens when the disk refuses or fails.

use crate::spill::{disk_mib, errors_of, is_spilled, spill_files, spilled};
use crate::support::*;
use rustix::process::Resource;
use std::io::{PipeWriter, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;

/// Fills the limit three times over, although the disk refuses.
fn goes_on_in_ram(cause: &str) {
    let errors = errors_of(|| drop(SIZES.map(|size| fill(64 * MIB, size))));
    assert_eq!(errors.matches("cannot spill").count(), 1, "{errors}");
    assert!(errors.contains(cause), "{errors}");
}

/// A child that checks `blocks` once its pipe is closed, and is then waited for.
struct Child(i32, Option<PipeWriter>);

impl Child {
    fn keeping(blocks: &[Block]) -> Self {
        let ((mut reader, writer), id) = (std::io::pipe().unwrap(), c!(fork()));
        if id == 0 {
            // Its elder siblings wait for the ends that it has inherited.
            (3..600).filter(|&number| number != reader.as_raw_fd()).for_each(|number| _ = c!(close(number)));
            assert_eq!(reader.read(&mut [0]).unwrap(), 0);
            blocks.iter().for_each(Block::check);
            c!(_exit(0));
        }
        Self(id, Some(writer))
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let (mut status, _) = (1, self.1.take().map(drop));
        assert_eq!((c!(waitpid(self.0, &raw mut status, 0)), status), (self.0, 0), "a child's blocks changed");
    }
}

/// Runs the case again in a process of its own, since a loss ends all that were forked from one. That has to end in `body`, and
/// to say `cause`.
fn loses_data(cause: &str, body: impl FnOnce()) {
    const IS_INNER: &str = "LOSES_DATA";
    if std::env::var_os(IS_INNER).is_some() {
        return body();
    }
    let output = std::process::Command::new(std::env::current_exe().unwrap()).env(IS_INNER, "1").output().unwrap();
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(74) && errors.contains(cause), "{}: {errors}", output.status);
}

fn fail_writes_before(end: fn()) {
    // Finds out here whether the case has to be skipped, which a child could not report.
    refuse(libc::SYS_getpgid, libc::EPERM);
    loses_data("failed: the disk has an I/O error", || {
        std::mem::forget(fill(40 * MIB, MIB));
        [libc::SYS_sync_file_range, libc::SYS_msync].into_iter().for_each(|call| refuse(call, libc::EIO));
        end();
    });
}

cases! {
    #[set(MILLPOND_MEMORY_LIMIT = "64MiB")]
    fn a_limit_on_file_sizes_raises_no_signal() {
        limit(Resource::Fsize, Some(20 << 20));
        goes_on_in_ram("ulimit -f");
    }

    #[set(MILLPOND_MEMORY_LIMIT = "64MiB")]
    fn a_full_disk_raises_no_signal() {
        refuse(libc::SYS_fallocate, libc::ENOSPC);
        goes_on_in_ram("the disk is full");
    }

    #[set(MILLPOND_MEMORY_LIMIT = "64MiB")]
    fn a_used_up_quota_raises_no_signal() {
        let _first = fill(100 * MIB, MIB);
        refuse(libc::SYS_fallocate, libc::EDQUOT);
        goes_on_in_ram("quota");
    }

    #[set(MILLPOND_MEMORY_LIMIT = "64MiB")]
    #[set(MILLPOND_SPILL_LIMIT = "30MiB")]
    fn the_files_keep_within_their_limit() {
        goes_on_in_ram("--spill-limit");
        let _blocks = fill(200 * MIB, MIB);
        assert!(disk_mib() <= 30, "{} MiB on disk", disk_mib());
    }

    fn a_refused_giant_leaves_spilling_on_for_the_others() {
        let errors = errors_of(|| c!(free(c!(malloc(4 << 40)))));
        assert!(errors.contains("cannot spill a block of 4194304 MiB"), "{errors}");
        assert!(is_spilled(&Block::new(30 * MIB)));
    }

    fn blocks_that_are_never_written_take_no_disk() {
        let blocks = [c!(calloc(1, 600 * MIB)), c!(malloc(300 * MIB)), c!(calloc(1, 300 * KIB))];
        assert!(blocks.iter().all(|block| !block.is_null()) && resident_mib() < 12);
        assert!(disk_mib() < 12, "{} MiB on disk", disk_mib());
    }

    fn disk_use_levels_off_while_some_child_is_always_alive() {
        let mut blocks: Vec<_> = (0..8).map(|_| spilled(2 * MIB)).collect();
        let (_eldest, mut youngest) = (Child::keeping(&blocks), Child::keeping(&blocks));
        for step in 0..100 {
            blocks[step % 8] = spilled(2 * MIB);
            youngest = Child::keeping(&blocks);
        }
        blocks.clear();
        c!(malloc_trim(0));
        eventually("only what the two children have is left", || disk_mib() < 60);
        drop(youngest);
    }

    fn a_failed_write_ends_the_process_at_exit() {
        fail_writes_before(|| c!(exit(0)));
    }

    fn a_failed_write_ends_the_process_at_an_exit_without_handlers() {
        fail_writes_before(|| c!(_exit(0)));
    }

    fn a_failed_write_ends_a_process_that_sleeps() {
        fail_writes_before(|| {
            c!(sleep(20));
            c!(abort());
        });
    }

    fn a_page_that_cannot_be_had_ends_the_process_with_the_cause() {
        loses_data("the disk is full or failing", || {
            let block = spilled(40 * MIB);
            let is_largest = |number: &i32| {
                let inode = std::fs::metadata(format!("/proc/self/fd/{number}")).map(|file| file.ino());
                inode.ok() == spill_files().iter().max_by_key(|file| file.blocks()).map(MetadataExt::ino)
            };
            let file = (3..1024).find(is_largest).unwrap();
            assert_eq!(c!(ftruncate(file, 20 << 20)), 0);
            block.check();
        });
    }

    fn other_bus_errors_are_left_alone() {
        let (_block, file, mut status) = (spilled(MIB), tempfile::tempfile().unwrap(), 0);
        let page = c!(mmap(std::ptr::null_mut(), 1, libc::PROT_READ, libc::MAP_SHARED, file.as_raw_fd(), 0));
        let child = c!(fork());
        if child == 0 {
            c!(_exit(c!(strlen(page.cast_const().cast())) as i32));
        }
        assert_eq!((c!(waitpid(child, &raw mut status, 0)), libc::WTERMSIG(status)), (child, libc::SIGBUS));
    }
}
