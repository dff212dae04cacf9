//! What is kept of a command line. No rule can tell a password from any other argument, so only names of code are.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

const SCRIPT_ENDINGS: &str = "py pyc pyz ipynb sh bash js mjs cjs ts jar java rb pl php lua jl r R";
/// Python's options that take the next word as their value.
const PYTHON_OPTIONS_WITH_VALUE: [&str; 3] = ["-W", "-X", "--check-hash-based-pycs"];

/// The program of `words`, and its script or module. Relative paths are those of the process `id`.
pub fn without_arguments(words: &[String], id: i32) -> Vec<String> {
    let Some((program, arguments)) = words.split_first() else { return Vec::new() };
    let locate =
        |word: &str| PathBuf::from(format!("/proc/{id}/{}/{word}", if word.starts_with('/') { "root" } else { "cwd" }));
    // A program that has set its title has all its words in the first.
    let program =
        if locate(program).is_file() { program } else { program.split_whitespace().next().unwrap_or_default() };
    // A launcher such as `env` or `timeout` may stand before Python.
    let python = words.iter().position(|word| is_python(word)).and_then(|index| python_target(&words[index + 1..]));
    let script = || arguments.iter().find(|word| is_script(&locate(word))).map(|script| vec![script.clone()]);
    [vec![program.to_owned()], python.or_else(script).unwrap_or_default()].concat()
}

fn is_python(word: &str) -> bool {
    let name = word.rsplit('/').next().unwrap_or_default();
    let version = ["python", "pypy"].into_iter().find_map(|start| name.strip_prefix(start));
    version.is_some_and(|version| {
        version.trim_end_matches(['t', 'd']).chars().all(|one| one.is_ascii_digit() || one == '.')
    })
}

/// `-m` with its module, or `-c` without its text. `None` if the interpreter's options end without either.
fn python_target(arguments: &[String]) -> Option<Vec<String>> {
    let mut words = arguments.iter().map(String::as_str);
    loop {
        let word = words.next().filter(|word| word.starts_with('-'))?;
        // Switches can be joined, as in `-um`.
        let option = word[1..].trim_start_matches(|one: char| !"cmWX-".contains(one));
        if PYTHON_OPTIONS_WITH_VALUE.contains(&&*format!("-{option}")) {
            words.next();
        } else if option.starts_with('c') {
            let worker = arguments.iter().filter(|word| *word == "--multiprocessing-fork").take(1);
            return Some(["-c".to_owned()].into_iter().chain(worker.cloned()).collect());
        } else if let Some(joined) = option.strip_prefix('m') {
            let module = Some(joined).filter(|joined| !joined.is_empty()).or_else(|| words.next())?;
            let is_name = module.chars().all(|one| one.is_alphanumeric() || "_.".contains(one));
            return is_name.then(|| vec!["-m".into(), module.into()]);
        }
    }
}

fn is_script(path: &Path) -> bool {
    let has_ending = path.extension().is_some_and(|found| SCRIPT_ENDINGS.split(' ').any(|ending| found == ending));
    let names_interpreter = || {
        let mut start = [0; 2];
        File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok() && start == *b"#!"
    };
    // Opening anything else could block, and reading a file of the kernel's could use it up.
    path.metadata().is_ok_and(|file| file.is_file() && (has_ending || (file.len() > 2 && names_interpreter())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_program_and_its_script_or_module_are_kept() {
        let folder = tempfile::tempdir().unwrap();
        for (name, text) in [("train.py", ""), ("torchrun", "#!/usr/bin/python3"), ("hunter2", "a key"), ("my job", "")]
        {
            std::fs::write(folder.path().join(name), text).unwrap();
        }
        let folder = folder.path().to_str().unwrap();
        for (line, kept) in [
            ("python3|-u|@/train.py|--token=hunter2|-m|hunter2", "python3|@/train.py"),
            ("/v/bin/python3.13t|-X|dev|-um|pkg.main|hunter2", "/v/bin/python3.13t|-m|pkg.main"),
            ("python|-Wignore::ImportWarning|-mhttp.server|hunter2", "python|-m|http.server"),
            ("python|-c|login('hunter2')|@/train.py", "python|-c"),
            ("python|-c|spawn_main(key=7)|--multiprocessing-fork", "python|-c|--multiprocessing-fork"),
            ("python|@/torchrun|--rdzv-id|hunter2|@/train.py", "python|@/torchrun"),
            ("env|TOKEN=hunter2|python|-m|job", "env|-m|job"),
            ("mysql|-m|hunter2|-phunter2|@/hunter2|hunter2.py", "mysql"),
            ("sh|-c|curl -u ada:hunter2", "sh"),
            ("gunicorn: worker --key hunter2", "gunicorn:"),
            ("@/my job|hunter2", "@/my job"),
        ] {
            let words: Vec<_> = line.replace('@', folder).split('|').map(str::to_owned).collect();
            assert_eq!(without_arguments(&words, std::process::id() as i32).join("|"), kept.replace('@', folder));
        }
    }
}
