//! The three loaders as programs, which `cargo test` builds unless it is given `--test`.
//!
//! `upload` runs on the simulated driver.

use std::process::{Command, Output};

const LOADERS: [&str; 3] = ["threads", "workers", "upload"];

fn run(loader: &str, arguments: &[&str]) -> Output {
    let folder = std::env::current_exe().unwrap().with_file_name("");
    let mut command = Command::new(folder.join("../examples").join(loader));
    // By name, because a path with a space cannot be preloaded.
    command.env("LD_LIBRARY_PATH", folder).env("LD_PRELOAD", "libsimulated_driver.so");
    command.args(["--batches", "7", "--batch-size", "4"]).args(arguments).output().unwrap()
}

fn complaint(loader: &str, arguments: &[&str]) -> String {
    let output = run(loader, arguments);
    assert_eq!(output.status.code(), Some(1), "{output:?}");
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn all_load_the_same_pixels_under_a_tight_budget() {
    let checksums = LOADERS.map(|loader| {
        let output = run(loader, &["--budget", "3MiB"]);
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap().lines().next().unwrap().to_owned()
    });
    assert!(checksums[0].starts_with("checksum ") && checksums.iter().all(|sum| *sum == checksums[0]), "{checksums:?}");
}

#[test]
fn a_users_folder_is_read_and_its_faults_are_named() {
    let folder = tempfile::tempdir().unwrap();
    let (path, file) = (folder.path().to_str().unwrap(), folder.path().join("a class/one pixel.JPEG"));
    std::fs::create_dir(file.parent().unwrap()).unwrap();
    LOADERS.iter().for_each(|loader| assert!(complaint(loader, &[path]).contains("no .jpg or .jpeg file")));
    std::fs::write(&file, "not an image").unwrap();
    LOADERS.iter().for_each(|loader| assert!(complaint(loader, &[path]).contains("one pixel.JPEG")));
    image::GrayImage::new(1, 1).save(&file).unwrap();
    for loader in LOADERS {
        assert!(run(loader, &[path]).stdout.starts_with(b"checksum 0\n"));
        assert!(complaint(loader, &[path, "--budget", "1000"]).contains("budget of 1000 bytes"));
    }
}
