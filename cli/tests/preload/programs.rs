//! What only another program can show. The C and C++ ones check themselves, and inherit the preload.

use crate::support::*;
use rustix::fs::StatVfsMountFlags;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus};

fn compiler_for(source: &str) -> Command {
    let (variable, usual) = if source.ends_with(".c") { ("CC", "cc") } else { ("CXX", "c++") };
    Command::new(std::env::var_os(variable).unwrap_or(usual.into()))
}

/// Builds `fixtures/{name}` with each of `builds`' flags in turn, and runs the file `program` that results.
fn status_of(name: &str, builds: &[&[&str]], arguments: &[&str]) -> ExitStatus {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let source = format!("{}/tests/preload/fixtures/{name}", env!("CARGO_MANIFEST_DIR"));
    for flags in builds {
        let mut compiler = compiler_for(name);
        compiler
            .current_dir(&folder)
            .args([&source, "-pthread", "-fno-builtin", "-fPIC", "-Wl,-rpath,$ORIGIN"])
            .args(*flags);
        assert!(compiler.status().unwrap_or_else(|_| skip("no compiler")).success());
    }
    Command::new(folder.path().join("program")).args(arguments).current_dir(&folder).status().unwrap()
}

fn build_and_run(name: &str, builds: &[&[&str]], arguments: &[&str]) {
    let status = status_of(name, builds, arguments);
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

    fn a_hook_that_drops_the_destination_of_moves_loses_no_bytes() {
        let builds: [&[&str]; 2] = [&["-DLIBRARY", "-shared", "-olibhook.so"], &["-L.", "-lhook", "-oprogram"]];
        ["0", "1", "5"].into_iter().for_each(|honest_calls| build_and_run("hook.c", &builds, &[honest_calls]));
    }

    fn a_deeply_bound_library_frees_our_blocks() {
        let builds: [&[&str]; 2] = [&["-DLIBRARY", "-shared", "-olibdeep.so"], &["-rdynamic", "-ldl", "-oprogram"]];
        ["now", "lazy"].into_iter().for_each(|binding| build_and_run("deep.c", &builds, &[binding]));
    }

    fn a_short_programs_blocks_keep_the_contract_without_the_heap() {
        let builds: [&[&str]; 1] = [&["-w", "-oprogram"]];
        build_and_run("first.c", &builds, &["rightly"]);
        for mistake in ["twice", "inside"] {
            assert_eq!(status_of("first.c", &builds, &[mistake]).signal(), Some(libc::SIGABRT));
        }
    }

    /// The heap's state is large, and each of its pages in the file would be copied by every process.
    fn the_library_has_little_initialised_data() {
        use object::{Object, ObjectSection};
        let bytes = std::fs::read(LIBRARY).unwrap();
        let size = object::File::parse(&*bytes).unwrap().section_by_name(".data").unwrap().size();
        assert!(size < 8 << 10, "{size} bytes");
    }

    fn a_privileged_program_ignores_the_variables() {
        let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let program = folder.path().join("millpond");
        std::fs::copy(env!("CARGO_BIN_EXE_millpond"), &program).unwrap();
        let complains = || {
            let output = Command::new(&program).arg("--version").env_clear().env("MILLPOND_IDLE_MS", "soon").output().unwrap();
            String::from_utf8_lossy(&output.stderr).contains("MILLPOND_IDLE_MS")
        };
        assert!(complains());
        std::os::unix::fs::chown(&program, None, Some(65534)).unwrap_or_else(|_| skip("there is no second group"));
        std::fs::set_permissions(&program, PermissionsExt::from_mode(0o2755)).unwrap();
        if rustix::fs::statvfs(&program).unwrap().f_flag.contains(StatVfsMountFlags::NOSUID) || rustix::thread::no_new_privs() != Ok(false) {
            skip("setgid has no effect here");
        }
        assert!(!complains());
    }

    fn operator_new_runs_the_handler_and_throws() {
        build_and_run("operators.cpp", &[&["-std=c++17", "-oprogram"]], &[]);
    }

    fn a_programs_own_operator_new_serves_the_other_forms() {
        build_and_run("operators.cpp", &[&["-std=c++17", "-DREPLACED", "-oprogram"]], &[]);
    }

    fn strict_run_refuses_a_setuid_program() {
        let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let program = if rustix::process::getuid().is_root() { folder.path().join("true") } else { "/usr/bin/passwd".into() };
        if program.starts_with(&folder) {
            std::fs::copy("/bin/true", &program).unwrap();
            std::os::unix::fs::chown(&program, Some(65534), None).unwrap_or_else(|_| skip("there is no second user"));
            std::fs::set_permissions(&program, PermissionsExt::from_mode(0o4755)).unwrap();
        }
        let is_honoured = rustix::fs::statvfs(&program).is_ok_and(|mount| !mount.f_flag.contains(StatVfsMountFlags::NOSUID));
        if !is_honoured || program.metadata().unwrap().permissions().mode() & libc::S_ISUID == 0 {
            skip("no setuid program at hand");
        }
        let mut command = Command::new(env!("CARGO_BIN_EXE_millpond"));
        let output = command.args(["run", "--strict"]).arg(program).arg("--help").output().unwrap();
        assert!(output.status.code() == Some(125) && String::from_utf8_lossy(&output.stderr).contains("setuid"));
    }

    /// As under Python.
    fn operator_new_throws_in_a_plugin_of_a_c_program() {
        let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let plugin = folder.path().join("plugin.so");
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/preload/fixtures/operators.cpp");
        let built = compiler_for(source).args([source, "-std=c++17", "-shared", "-fPIC", "-o"]).arg(&plugin).status();
        assert!(built.unwrap_or_else(|_| skip("no compiler")).success());
        let path = std::ffi::CString::new(plugin.into_os_string().into_encoded_bytes()).unwrap();
        let main = c!(dlsym(c!(dlopen(path.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL)), c"main".as_ptr()));
        // SAFETY: the plugin defines it with this type.
        let main: Option<extern "C" fn() -> i32> = unsafe { std::mem::transmute(main) };
        assert_eq!(main.unwrap()(), 0);
    }
}
