//! Builds the two `libmillpond.so` that the command embeds, so that `cargo install` needs no second file.
//!
//! Cargo cannot depend on a `cdylib`. So `preload`, a link to the library's source, is built here as a package of its
//! own, against the copies of `millpond` and `millpond-probe` that this package depends on, with this package's lockfile and `RUSTFLAGS`.

use std::env::{var, var_os};
use std::error::Error;
use std::fs;
use std::path::PathBuf;
use std::process::{Command, Stdio};

/// They follow the user's flags. `operator new` throws through the library, and a static C library cannot be preloaded.
const NEEDED_FLAGS: [&str; 2] = ["-Cpanic=unwind", "-Ctarget-feature=-crt-static"];

fn main() -> Result<(), Box<dyn Error>> {
    let (out, target, heap) = (PathBuf::from(var("OUT_DIR")?), var("TARGET")?, millpond::__SOURCE_FOLDER);
    if var("CARGO_CFG_TARGET_OS")? != "linux" {
        return Err("the millpond command is for Linux; the crate millpond builds on other systems too".into());
    }
    let package = PathBuf::from(var("CARGO_MANIFEST_DIR")?);
    // A published package has its own, and a checkout the workspace's.
    let lockfile = package.ancestors().map(|folder| folder.join("Cargo.lock")).find(|path| path.is_file());
    let lockfile = lockfile.ok_or("the package has no Cargo.lock")?;
    println!("cargo::rerun-if-changed=preload");
    let probe = millpond_probe::SOURCE_FOLDER;
    println!("cargo::rerun-if-changed={heap}/src");
    println!("cargo::rerun-if-changed={probe}/src");
    println!("cargo::rerun-if-changed={}", lockfile.display());

    let source = package.join("preload/lib.rs");
    let manifest = format!(
        r#"
        package = {{ name = "millpond-preload", edition = "2024" }}
        lib = {{ name = "millpond", crate-type = ["cdylib"], path = {source:?} }}
        dependencies.libc = "0.2"
        dependencies.heap = {{ package = "millpond", path = {heap:?} }}
        dependencies.millpond-probe = {{ path = {probe:?}, features = ["sampler"], optional = true }}
        features.stacks = ["dep:millpond-probe"]
        # A published probe names the crate by its version.
        patch.crates-io.millpond.path = {heap:?}
        profile.release = {{ codegen-units = 1, lto = true }}
        [workspace]
        "#
    );
    fs::write(out.join("Cargo.toml"), manifest)?;
    // Cargo keeps the versions in it, and drops the packages that the library does not need.
    fs::write(out.join("Cargo.lock"), fs::read(lockfile)?)?;

    // `cargo install` without `--locked` has downloaded the newest versions, which may not be the locked ones.
    let mut fetch = Command::new(var("CARGO")?);
    fetch.current_dir(&out).args(["fetch", "--offline", "--target", &target]).stderr(Stdio::null());
    let offline = fetch.status()?.success().then_some("--offline");

    let mut cargo = Command::new(var("CARGO")?);
    cargo.current_dir(&out).args(["build", "--release", "--target", &target, "--target-dir", "target"]).args(offline);
    let users_flags = var("CARGO_ENCODED_RUSTFLAGS")?;
    let flags: Vec<_> = users_flags.split('\x1f').filter(|flag| !flag.is_empty()).chain(NEEDED_FLAGS).collect();
    // The outer build's lints and panic strategy are for the command, and its folders are locked.
    cargo.env_remove("RUSTC_WORKSPACE_WRAPPER").env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"));
    cargo.env("CARGO_PROFILE_RELEASE_PANIC", "unwind").env("CARGO_BUILD_BUILD_DIR", out.join("target"));
    if let Some(linker) = var_os("RUSTC_LINKER") {
        cargo.arg("--config").arg(format!("target.{target}.linker={linker:?}"));
    }
    for (name, more_arguments) in [("EMBEDDED_LIBRARY", None), ("EMBEDDED_WITH_STACKS", Some("--features=stacks"))] {
        let library = out.join(name.to_lowercase()).join("libmillpond.so");
        fs::create_dir_all(out.join(name.to_lowercase()))?;
        // Clippy links nothing, and has a build script and a folder of its own.
        if cfg!(clippy) {
            fs::write(&library, [])?;
        } else if cargo.args(more_arguments).status()?.success() {
            fs::copy(out.join("target").join(&target).join("release/libmillpond.so"), &library)?;
        } else {
            return Err("libmillpond.so did not build".into());
        }
        println!("cargo::rustc-env={name}={}", library.display());
    }
    Ok(())
}
