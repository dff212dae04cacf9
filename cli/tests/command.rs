//! The `millpond` command, as a user runs it.

use rustix::process::{Pid, Signal, WaitOptions, kill_process, kill_process_group, waitpid};
use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader, Lines, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};

const COMMAND: &str = env!("CARGO_BIN_EXE_millpond");
const SCRATCH: &str = env!("CARGO_TARGET_TMPDIR");
/// The program runs under a supervisor in one mode, and in the command's place in the other.
const MODES: [&[&str]; 2] = [&["run", "--"], &["run", "--quiet", "--"]];

fn millpond(arguments: &[&str]) -> Command {
    let mut command = Command::new(COMMAND);
    command.args(arguments).env("XDG_CACHE_HOME", SCRATCH).env_remove("LD_PRELOAD").stdin(Stdio::null());
    command
}

/// The exit code, stdout and stderr.
fn finish(command: &mut Command) -> (Option<i32>, String, String) {
    let output = command.output().unwrap();
    let [out, errors] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    (output.status.code(), out, errors)
}

/// Runs a shell script in a process group of its own, until it has printed its first line.
fn start(script: &str) -> (Child, Lines<BufReader<ChildStdout>>) {
    let mut command = millpond(&["run", "sh", "-c", script]);
    let mut child =
        command.process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    assert_eq!(lines.next().unwrap().unwrap(), "ready");
    (child, lines)
}

fn compile(folder: &Path, source: &str, flags: &[&str]) -> PathBuf {
    fs::write(folder.join("main.c"), source).unwrap();
    assert!(
        Command::new("cc")
            .current_dir(folder)
            .args(["main.c", "-o", "program"])
            .args(flags)
            .status()
            .unwrap()
            .success()
    );
    folder.join("program")
}

#[test]
fn the_program_and_its_children_are_preloaded() {
    for mode in MODES {
        let script = "grep -l libmillpond /proc/$$/maps /proc/self/maps | wc -l";
        assert_eq!(finish(millpond(mode).args(["sh", "-c", script])).1.trim(), "2");
    }
}

#[test]
fn arguments_and_streams_pass_through() {
    for mode in MODES {
        let mut command = millpond(mode);
        command.args(["sh", "-c", r#"printf '[%s]' "$@"; cat; exit 42"#, "sh", "--quiet", "", "a b;$x"]);
        command.arg(OsStr::from_bytes(b"\xff")).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        child.stdin.take().unwrap().write_all(b"input").unwrap();
        let output = child.wait_with_output().unwrap();
        assert_eq!((output.status.code(), &output.stdout[..]), (Some(42), &b"[--quiet][][a b;$x][\xff]input"[..]));
        assert_eq!(output.stderr.is_empty(), mode.contains(&"--quiet"));
    }
}

#[test]
fn the_summary_gives_the_peak_and_the_final_memory() {
    let folder = tempfile::tempdir_in(SCRATCH).unwrap();
    let source = "#include <malloc.h>\n#include <string.h>\n#include <unistd.h>\n\
                  int main(void) { free(memset(malloc(200 << 20), 1, 200 << 20)); malloc_trim(0);\
                  memset(malloc(50 << 20), 1, 50 << 20); sleep(1); _exit(0); }";
    let (_, _, summary) = finish(millpond(&["run"]).arg(compile(folder.path(), source, &["-fno-builtin"])));
    let mib = |label: &str| {
        let size = summary.lines().find_map(|line| line.strip_prefix(label)).unwrap();
        size.trim().parse::<bytesize::ByteSize>().unwrap().0 >> 20
    };
    assert!(summary.starts_with("millpond: time "), "{summary}");
    assert!((200..215).contains(&mib("millpond: peak memory")), "{summary}");
    assert!((1..65).contains(&mib("millpond: final memory")), "{summary}");
}

#[test]
fn failures_have_the_statuses_of_env() {
    for mode in MODES {
        let (code, _, errors) = finish(millpond(mode).arg("no-such-program"));
        assert!(code == Some(127) && errors.contains("no-such-program"), "{errors}");
        assert_eq!(finish(millpond(mode).arg("/")).0, Some(126));
        let killed = millpond(mode).args(["sh", "-c", "kill -USR1 $$"]).output().unwrap();
        assert_eq!(killed.status.signal(), Some(libc::SIGUSR1));
    }
}

#[test]
fn ignored_signals_and_closed_streams_are_inherited() {
    let probe = "grep -E 'Sig(Ign|Blk)' /proc/self/status; env $RUN readlink /proc/self/fd/0 <&-";
    for traps in ["", "trap '' PIPE HUP;"] {
        let through = |run: String| {
            let mut shell = Command::new("sh");
            finish(shell.args(["-c", &format!("{traps} $RUN {probe}")]).env("RUN", run).env("XDG_CACHE_HOME", SCRATCH))
                .1
        };
        for mode in MODES {
            assert_eq!(through(format!("{COMMAND} {}", mode.join(" "))), through("env".to_owned()));
        }
    }
}

#[test]
fn a_signal_arrives_once_whether_sent_to_the_command_or_its_group() {
    let folder = tempfile::tempdir_in(SCRATCH).unwrap();
    // Real-time signals queue up, so a second delivery would be counted.
    let source = "#include <signal.h>\n#include <stdio.h>\n#include <unistd.h>\n\
                  int main(void) { sigset_t all; int signal; sigfillset(&all); sigprocmask(SIG_BLOCK, &all, 0);\
                  for (puts(\"ready\"); !fflush(stdout) && !sigwait(&all, &signal) && signal != SIGRTMAX;)\
                  printf(\"%d\\n\", signal); }";
    let (mut child, mut lines) = start(&format!("exec {:?}", compile(folder.path(), source, &[])));
    let send = |to: i32, signal| {
        // SAFETY: the call takes no pointers, and the process is our own child.
        assert_eq!(unsafe { libc::kill(to, signal) }, 0);
    };
    let id = child.id() as i32;
    for (to, signal) in [(id, libc::SIGTERM), (-id, libc::SIGRTMIN()), (id, libc::SIGRTMIN() + 1)] {
        send(to, signal);
        assert_eq!(lines.next().unwrap().unwrap(), signal.to_string());
    }
    send(id, libc::SIGRTMAX());
    assert!(lines.next().is_none() && child.wait().unwrap().success());
}

#[test]
fn the_command_stops_and_continues_with_the_program() {
    for send in [kill_process, kill_process_group] {
        let (mut child, mut lines) = start("echo ready; read line; echo $line");
        let id = Pid::from_child(&child);
        send(id, Signal::TSTP).unwrap();
        let (_, status) = waitpid(Some(id), WaitOptions::UNTRACED).unwrap().unwrap();
        assert_eq!(status.stopping_signal(), Some(libc::SIGTSTP));
        send(id, Signal::CONT).unwrap();
        writeln!(child.stdin.as_ref().unwrap(), "continued").unwrap();
        assert_eq!(lines.next().unwrap().unwrap(), "continued");
        assert!(child.wait().unwrap().success());
    }
}

#[test]
fn a_program_that_stops_itself_stops_the_command_and_may_be_continued_alone() {
    for is_continued_alone in [false, true] {
        let (mut child, mut lines) = start("echo ready; echo $$; kill -TSTP $$; echo continued");
        let (id, program) = (Pid::from_child(&child), lines.next().unwrap().unwrap().parse().unwrap());
        let (_, status) = waitpid(Some(id), WaitOptions::UNTRACED).unwrap().unwrap();
        assert_eq!(status.stopping_signal(), Some(libc::SIGTSTP));
        if is_continued_alone {
            kill_process(Pid::from_raw(program).unwrap(), Signal::CONT)
        } else {
            kill_process_group(id, Signal::CONT)
        }
        .unwrap();
        assert_eq!(lines.next().unwrap().unwrap(), "continued");
        assert!(child.wait().unwrap().success());
    }
}

#[test]
fn a_reader_sees_the_program_close_any_descriptor() {
    let script = r#"exec "$0" run sh -c 'echo last >&3; exec 3>&-; read line' 3>&1 >/dev/null 2>&1"#;
    let mut shell = Command::new("sh");
    shell.args(["-c", script, COMMAND]).env("XDG_CACHE_HOME", SCRATCH).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut child = shell.spawn().unwrap();
    assert_eq!(std::io::read_to_string(child.stdout.take().unwrap()).unwrap(), "last\n");
    assert_eq!(child.try_wait().unwrap(), None);
    child.wait().unwrap();
}

#[test]
fn killing_the_command_kills_the_program() {
    let (mut child, mut lines) = start("echo ready; exec sleep 1000");
    child.kill().unwrap();
    assert!(lines.next().is_none());
    assert_eq!(child.wait().unwrap().signal(), Some(libc::SIGKILL));
}

#[test]
fn a_reader_sees_the_program_close_its_output() {
    let (mut child, mut lines) = start("echo ready; exec >&-; read line");
    assert!(lines.next().is_none());
    assert_eq!(child.try_wait().unwrap(), None);
    child.wait().unwrap();
}

#[test]
fn the_program_has_the_terminal_and_gets_ctrl_c() {
    use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let mut terminal = fs::File::from(openpt(flags).unwrap());
    unlockpt(&terminal).unwrap();
    let line = ioctl_tiocgptpeer(&terminal, flags).unwrap();
    let mut command = millpond(&["run", "sh", "-c", "test -t 0 && echo > /dev/tty && exec sleep 1000"]);
    let take_terminal = || {
        // SAFETY: no handler is installed. A shell starts its background jobs with the signal ignored.
        unsafe { libc::signal(libc::SIGINT, libc::SIG_DFL) };
        Ok(rustix::process::setsid().and_then(|_| rustix::process::ioctl_tiocsctty(std::io::stdin()))?)
    };
    // SAFETY: it makes three plain system calls.
    let mut child = unsafe { command.pre_exec(take_terminal) }.stdin(line).stderr(Stdio::null()).spawn().unwrap();
    terminal.read_exact(&mut [0]).unwrap();
    terminal.write_all(b"\x03").unwrap();
    assert_eq!(child.wait().unwrap().signal(), Some(libc::SIGINT));
}

#[test]
fn an_existing_preload_is_kept_behind_ours() {
    let library = finish(&mut millpond(&["lib"])).1;
    let nested = ["run", "-q", COMMAND, "run", "-q", "printenv", "LD_PRELOAD"];
    assert_eq!(finish(millpond(&nested).env("LD_PRELOAD", "libm.so.6")).1, format!("{}:libm.so.6\n", library.trim()));
}

#[test]
fn a_static_program_runs_with_a_warning_unless_strict() {
    let folder = tempfile::tempdir_in(SCRATCH).unwrap();
    let program = compile(folder.path(), "int main(void) { return 3; }", &["-static"]);
    let script = folder.path().join("script");
    // Written by another process: a file that this one has open for writing while a test forks cannot be run.
    let write = format!("echo '#! {}' > script; chmod +x script", program.display());
    assert!(Command::new("sh").args(["-c", &write]).current_dir(&folder).status().unwrap().success());
    for path in [&program, &script] {
        let (code, _, errors) = finish(millpond(&["run", "--quiet"]).arg(path));
        assert!(code == Some(3) && errors.contains("warning") && errors.contains("statically linked"), "{errors}");
        let (code, _, errors) = finish(millpond(&["run", "--strict"]).arg(path));
        assert!(code == Some(125) && errors.contains("statically linked"), "{errors}");
    }
    assert_eq!(finish(&mut millpond(&["run", "--strict", "true"])).0, Some(0));
}

#[test]
fn a_wrong_setting_gets_one_line_with_the_default() {
    for (name, value, default) in [
        ("MILLPOND_IDLE_MS", "1s", "1000"),
        ("MILLPOND_IDLE_MS", "-1", "1000"),
        ("MILLPOND_IDLE_MS", "99999999999", "1000"),
        ("MILLPOND_HUGE_PAGES", "two\nlines", "on"),
        ("MILLPOND_HELPER_THREAD", "", "on"),
        ("MILLPOND_IDLE", "5", "MILLPOND_IDLE_MS=1000"),
    ] {
        let mut preloaded = Command::new("true");
        preloaded.env("LD_PRELOAD", env!("EMBEDDED_LIBRARY"));
        for mut command in [millpond(&["run", "-q", "sh", "-c", "env true; env true"]), preloaded] {
            let (code, _, errors) = finish(command.env(name, value));
            assert!(code == Some(0) && errors.lines().count() == 1, "{errors}");
            assert!(errors.starts_with(&format!("millpond: {name}")) && errors.contains(default), "{errors}");
        }
    }
    assert_eq!(finish(millpond(&["run", "-q", "printenv", "MILLPOND_IDLE_MS"]).env("MILLPOND_IDLE_MS", "0")).1, "0\n");
}

#[test]
fn lib_installs_a_copy_that_can_be_preloaded() {
    let folder = tempfile::tempdir_in(SCRATCH).unwrap();
    let (code, path, _) = finish(millpond(&["lib", "--install", "new/folder"]).current_dir(&folder));
    assert_eq!((code, Path::new(path.trim())), (Some(0), &*folder.path().join("new/folder/libmillpond.so")));
    assert!(finish(Command::new("cat").arg("/proc/self/maps").env("LD_PRELOAD", path.trim())).1.contains(path.trim()));
    let (code, _, errors) = finish(millpond(&["lib", "--install", "a b"]).current_dir(&folder));
    assert!(code == Some(125) && errors.contains("space"), "{errors}");
}

#[test]
fn a_lone_command_unpacks_its_own_library_where_it_is_safe() {
    let folder = tempfile::tempdir_in(SCRATCH).unwrap();
    let lone = folder.path().join("millpond-alone");
    fs::hard_link(COMMAND, &lone).unwrap();
    let locate = |cache: &str| {
        let (_, path, _) = finish(
            Command::new(&lone)
                .arg("lib")
                .env("XDG_CACHE_HOME", folder.path().join(cache))
                .env("TMPDIR", folder.path().join("tmp")),
        );
        assert!(fs::read(path.trim()).unwrap() == fs::read(env!("EMBEDDED_LIBRARY")).unwrap());
        PathBuf::from(path.trim())
    };
    let path = locate("cache");
    assert!(path.starts_with(folder.path().join("cache/millpond")));
    fs::write(&path, "damaged").unwrap();
    assert_eq!(locate("cache"), path);
    assert!(locate("with space").starts_with(folder.path().join("tmp")));
    fs::set_permissions(folder.path().join("cache/millpond"), Permissions::from_mode(0o777)).unwrap();
    assert!(locate("cache").starts_with(folder.path().join("tmp")));

    fs::write(folder.path().join("libmillpond.so"), "beside").unwrap();
    assert_eq!(Path::new(finish(Command::new(&lone).arg("lib")).1.trim()), folder.path().join("libmillpond.so"));
}
