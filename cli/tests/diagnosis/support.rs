//! Building the fixtures and running the command on them.

use serde_json::Value;
use std::ffi::OsStr;
use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};
use tempfile::TempDir;

const SCRATCH: &str = env!("CARGO_TARGET_TMPDIR");

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/diagnosis/fixtures").join(name)
}

/// The number of the fixture's line that has `marker`.
pub fn line_of(name: &str, marker: &str) -> usize {
    1 + fs::read_to_string(fixture(name)).unwrap().lines().position(|line| line.contains(marker)).unwrap()
}

/// A working folder with `./causes` in it.
pub struct Bench(TempDir);

/// What a command said, on either stream, and its JSON.
pub struct Said {
    pub output: Output,
    pub text: String,
    pub json: Value,
}

impl Bench {
    pub fn new() -> Self {
        let bench = Self(tempfile::tempdir_in(SCRATCH).unwrap());
        bench.build("cc", "causes.c", "-o causes -O1 -g -fno-builtin -fomit-frame-pointer -pthread");
        bench
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn build(&self, compiler: &str, source: &str, flags: &str) {
        let status = Command::new(compiler).current_dir(&self.0).arg(fixture(source)).args(flags.split(' ')).status();
        assert!(status.unwrap().success());
    }

    /// `words` are split at spaces.
    pub fn millpond(&self, words: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_millpond"));
        command.current_dir(&self.0).args(words.split(' ')).env("XDG_CACHE_HOME", SCRATCH).env_remove("LD_PRELOAD");
        // However full this machine's disk is.
        command.env_remove("PYTHONMALLOC").env("MILLPOND_SPILL_LIMIT", "1TiB");
        command.stdin(Stdio::null());
        command
    }

    /// The JSON is that of `out.json`, if the command wrote it.
    pub fn finish(&self, command: &mut Command) -> Said {
        let _ = fs::remove_file(self.path("out.json"));
        let output = command.output().unwrap();
        let text = String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat()).into_owned();
        let json = fs::read(self.path("out.json")).map_or(Value::Null, |json| serde_json::from_slice(&json).unwrap());
        Said { output, text, json }
    }

    pub fn say(&self, words: &str) -> Said {
        self.finish(&mut self.millpond(words))
    }

    pub fn run(&self, words: &str) -> Said {
        self.say(&format!("run --json out.json {words}"))
    }
}

impl Said {
    #[track_caller]
    pub fn is(&self, kind: &str) -> &Self {
        assert_eq!(self.json["verdict"]["kind"], kind, "{}", self.text);
        self.has(&format!("verdict       {kind}: "))
    }

    #[track_caller]
    pub fn has(&self, part: &str) -> &Self {
        assert!(self.text.contains(part), "no {part:?} in:\n{}", self.text);
        self
    }

    #[track_caller]
    pub fn fails(&self, cause: &str) {
        assert_eq!(self.output.status.code(), Some(125), "{}", self.text);
        self.has(cause);
    }

    /// The number at a JSON pointer is within a third of `mib`.
    #[track_caller]
    pub fn is_near(&self, pointer: &str, mib: f64) -> &Self {
        let found = self.json.pointer(pointer).and_then(Value::as_f64).map(|bytes| bytes / 1048576.0);
        assert!(found.is_some_and(|found| (found / mib - 1.0).abs() < 0.33), "{pointer} is {found:?}:\n{}", self.text);
        self
    }

    /// The verdict names the fixture's line that has `marker`, and the text shows it before any other of that file.
    #[track_caller]
    pub fn leads_with(&self, file: &str, marker: &str) -> &Self {
        let (line, number) = (&self.json["verdict"]["line"], line_of(file, marker));
        assert!(line["line"] == number && line["source"].as_str().unwrap().contains(marker), "{line}\n{}", self.text);
        let first = self.text.split_once(&format!("{file}:")).unwrap().1;
        assert_eq!(first.split(|one: char| !one.is_ascii_digit()).next(), Some(&*number.to_string()), "{}", self.text);
        self.has("your line").has(marker)
    }

    /// The first site has this frame among its `frames` or its `python` ones, and the text shows it.
    #[track_caller]
    pub fn blames(&self, stack: &str, function: &str, file: &str, marker: &str) {
        let line = line_of(file, marker);
        let is_it = |frame: &Value| {
            frame["function"] == function && frame["line"] == line && frame["file"].as_str().unwrap().ends_with(file)
        };
        let frames = self.json["sites"][0][stack].as_array();
        assert!(frames.is_some_and(|frames| frames.iter().any(is_it)), "{}{:#?}", self.text, frames);
        self.has(&format!("{file}:{line}"));
    }
}

/// A process that is killed when the test ends.
pub struct Background(pub Child);

impl Drop for Background {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

#[track_caller]
pub fn eventually<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let end = Instant::now() + Duration::from_secs(30);
    loop {
        match attempt() {
            Some(result) => return result,
            None => assert!(Instant::now() < end, "it never happened"),
        }
        std::thread::sleep(Duration::from_millis(50));
    }
}

/// Runs `program` with metrics on a free port, and returns their address.
pub fn serve<S: AsRef<OsStr>>(bench: &Bench, program: &[S]) -> (Background, String) {
    let mut child = bench.millpond("run --quiet --metrics 0").args(program).stderr(Stdio::piped()).spawn().unwrap();
    let line = BufReader::new(child.stderr.take().unwrap()).lines().next().unwrap().unwrap();
    let address = line.strip_prefix("millpond: metrics at http://").unwrap().strip_suffix("/metrics").unwrap();
    (Background(child), address.to_owned())
}

pub fn fetch(address: &str, path: &str) -> String {
    let (mut stream, mut answer) = (TcpStream::connect(address).unwrap(), String::new());
    write!(stream, "GET {path} HTTP/1.0\r\n\r\n").unwrap();
    stream.read_to_string(&mut answer).unwrap();
    answer
}
