//! Builds the command for the wheel, and lays it and its library out in `OUT_DIR` as they are in the wheel.
//!
//! maturin packs an extension or a program, not both. A Python script in the command's place would not do: the
//! interpreter leaves `SIGPIPE` ignored in the user's program.

use serde_json::Value;
use std::env::{var, var_os};
use std::error::Error;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

/// Returns the paths of the command and of the library.
fn build(folder: &Path) -> Result<[PathBuf; 2], Box<dyn Error>> {
    let mut cargo = Command::new(var("CARGO")?);
    cargo.args(["build", "--package", "millpond-cli", "--locked", "--message-format", "json-render-diagnostics"]);
    let profile = match (&*var("PROFILE")?, &*var("OPT_LEVEL")?) {
        ("release", "3") => "release",
        ("release", _) => "command",
        _ => "dev",
    };
    cargo.args(["--profile", profile, "--target", &var("TARGET")?]);
    // It inherits the user's `RUSTFLAGS`. The outer build's lints are for the extension, and its folders are locked.
    cargo.env_remove("RUSTC_WORKSPACE_WRAPPER");
    cargo.env("CARGO_TARGET_DIR", folder).env("CARGO_BUILD_BUILD_DIR", folder);
    let output = cargo.stderr(Stdio::inherit()).output()?;
    let messages =
        serde_json::Deserializer::from_slice(&output.stdout).into_iter().collect::<Result<Vec<Value>, _>>()?;
    let command = messages.iter().find_map(|message| message["executable"].as_str());
    let mut variables = messages.iter().filter_map(|message| message["env"].as_array()).flatten();
    let library = variables.find(|pair| pair[0] == "EMBEDDED_LIBRARY").and_then(|pair| pair[1].as_str());
    let (command, library) = command.zip(library).ok_or("the command did not build")?;
    Ok([command, library].map(PathBuf::from))
}

/// The same for a command that is built already, as the tests' is. It has to run on this machine.
fn adopt(command: PathBuf, folder: &Path) -> Result<[PathBuf; 2], Box<dyn Error>> {
    println!("cargo::rerun-if-changed={}", command.display());
    let is_done = Command::new(&command).args(["lib", "--install"]).arg(folder).status()?.success();
    is_done.then(|| [command, folder.join("libmillpond.so")]).ok_or("the command gave no library".into())
}

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=build.rs");
    if var_os("CARGO_FEATURE_WHEEL").is_none() {
        return Ok(());
    }
    for source in ["Cargo.lock", "build.rs", "src", "cli/src", "cli/build.rs", "preload/src", "probe/src"] {
        println!("cargo::rerun-if-changed=../{source}");
    }
    let (out, version) = (PathBuf::from(var("OUT_DIR")?), var("CARGO_PKG_VERSION")?);
    let places = [(format!("millpond-{version}.data/scripts"), "millpond"), ("millpond".into(), "libmillpond.so")];
    println!("cargo::rerun-if-env-changed=WHEEL_COMMAND");
    let scratch = out.join("target");
    let files = var_os("WHEEL_COMMAND").map_or_else(|| build(&scratch), |command| adopt(command.into(), &scratch))?;
    for (file, (folder, name)) in files.into_iter().zip(places) {
        fs::create_dir_all(out.join(&folder))?;
        fs::copy(file, out.join(folder).join(name))?;
    }
    Ok(())
}
