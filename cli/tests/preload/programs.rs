//! What only a C or C++ program can show. The programs check themselves, and inherit the preload.

use crate::support::*;
use std::process::Command;

/// Builds `fixtures/{name}` with each of `builds`' flags in turn, and runs the file `program` that results.
fn build_and_run(name: &str, builds: &[&[&str]], arguments: &[&str]) {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let source = format!("{}/tests/preload/fixtures/{name}", env!("CARGO_MANIFEST_DIR"));
    for flags in builds {
        let mut compiler = Command::new(if name.ends_with(".c") { "cc" } else { "c++" });
        compiler
            .current_dir(&folder)
            .args([&source, "-pthread", "-fno-builtin", "-fPIC", "-Wl,-rpath,$ORIGIN"])
            .args(*flags);
        assert!(compiler.status().unwrap_or_else(|_| skip("no compiler")).success());
    }
    let status = Command::new(folder.path().join("program")).args(arguments).current_dir(&folder).status().unwrap();
    assert!(status.success(), "{status}");
}

fn run_lifetime(scenario: &str) {
    let builds: [&[&str]; 2] = [&["-DLIBRARY", "-shared", "-olibfirst.so"], &["-L.", "-lfirst", "-oprogram"]];
    build_and_run("lifetime.c", &builds, &[scenario]);
}

cases! {
    fn a_library_allocates_and_fills_glibcs_tables_before_us() { run_lifetime("early") }
    fn fork_handlers_may_take_locks_that_allocating_threads_hold() { run_lifetime("handlers") }
    fn fork_beside_threads_that_allocate_under_stream_locks() { run_lifetime("streams") }
    fn the_process_ends_after_main_calls_pthread_exit() { run_lifetime("exit") }

    fn operator_new_runs_the_handler_and_throws() {
        build_and_run("operators.cpp", &[&["-std=c++17", "-oprogram"]], &[]);
    }

    fn a_programs_own_operator_new_serves_the_other_forms() {
        build_and_run("operators.cpp", &[&["-std=c++17", "-DREPLACED", "-oprogram"]], &[]);
    }

    /// As under Python.
    fn operator_new_throws_in_a_plugin_of_a_c_program() {
        let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let plugin = folder.path().join("plugin.so");
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/preload/fixtures/operators.cpp");
        let built = Command::new("c++").args([source, "-std=c++17", "-shared", "-fPIC", "-o"]).arg(&plugin).status();
        assert!(built.unwrap_or_else(|_| skip("no compiler")).success());
        let path = std::ffi::CString::new(plugin.into_os_string().into_encoded_bytes()).unwrap();
        let main = c!(dlsym(c!(dlopen(path.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL)), c"main".as_ptr()));
        // SAFETY: the plugin defines it with this type.
        let main: Option<extern "C" fn() -> i32> = unsafe { std::mem::transmute(main) };
        assert_eq!(main.unwrap()(), 0);
    }
}
