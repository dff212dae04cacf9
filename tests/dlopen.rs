//! The allocator in a `cdylib` that is opened and closed at run time, in a program that has its own copy.

use std::ffi::CString;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

#[global_allocator]
static ALLOCATOR: millpond::Millpond = millpond::Millpond;

/// Builds it as a user's package would be built.
fn build_plugin() -> CString {
    let (root, folder) = (env!("CARGO_MANIFEST_DIR"), Path::new(env!("CARGO_TARGET_TMPDIR")).join("plugin"));
    let source = format!("{root}/tests/fixtures/plugin.rs");
    let manifest = format!(
        r#"
        package = {{ name = "plugin", edition = "2024" }}
        lib = {{ crate-type = ["cdylib"], path = {source:?} }}
        dependencies = {{ millpond.path = {root:?} }}
        [workspace]
        "#
    );
    std::fs::create_dir_all(&folder).unwrap();
    std::fs::write(folder.join("Cargo.toml"), manifest).unwrap();
    let mut cargo = Command::new(env!("CARGO"));
    assert!(
        cargo
            .current_dir(&folder)
            .args(["build", "-q", "--offline", "--target-dir", "out"])
            .status()
            .unwrap()
            .success()
    );
    CString::new(folder.join("out/debug/libplugin.so").into_os_string().into_encoded_bytes()).unwrap()
}

fn resident_mib() -> u64 {
    procfs::process::Process::myself().unwrap().status().unwrap().rssanon.unwrap() / 1024
}

#[test]
#[cfg_attr(target_feature = "crt-static", ignore = "a static program opens no library")]
fn a_plugin_allocates_returns_memory_and_survives_dlclose() {
    let path = build_plugin();
    let before = resident_mib();
    let open_use_and_close = move || {
        // SAFETY: the path is a C string, and names our own fixture.
        let plugin = unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOW) };
        assert!(!plugin.is_null());
        // SAFETY: the fixture exports this function.
        let work: extern "C" fn(usize) -> usize = unsafe { std::mem::transmute(libc::dlsym(plugin, c"work".as_ptr())) };
        assert!(work(100) >= 99 << 20);
        assert!(resident_mib() > before + 90 && millpond::stats().peak.live < 50 << 20);
        // SAFETY: `work` is not called again. The thread's exit hook and the helper thread still run.
        assert_eq!(unsafe { libc::dlclose(plugin) }, 0);
    };
    std::thread::spawn(open_use_and_close).join().unwrap();
    let deadline = Instant::now() + Duration::from_secs(30);
    while resident_mib() > before + 16 {
        assert!(Instant::now() < deadline, "the plugin's memory did not go back");
        std::thread::sleep(Duration::from_millis(50));
    }
}
