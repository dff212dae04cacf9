//! Builds the two `libmillpond.so` that the command embeds, so that `cargo install` needs no second file.
//!
//! Cargo cannot depend on a `cdylib`. So `preload`, a link to the library's source, is built here as a package of
//! its own, offline, against the copy of `millpond` that this package depends on.

use std::env::{var, var_os};
use std::error::Error;
use std::path::PathBuf;
use std::process::Command;

fn main() -> Result<(), Box<dyn Error>> {
    let (out, target) = (PathBuf::from(var("OUT_DIR")?), var("TARGET")?);
    let heap = var("DEP_MILLPOND_ROOT")?;
    let source = format!("{}/preload/lib.rs", var("CARGO_MANIFEST_DIR")?);
    println!("cargo::rerun-if-changed=preload");
    println!("cargo::rerun-if-changed={heap}/src");

    let manifest = format!(
        r#"
        package = {{ name = "millpond-preload", edition = "2024" }}
        lib = {{ name = "millpond", crate-type = ["cdylib"], path = {source:?} }}
        dependencies = {{ libc = "0.2", heap = {{ package = "millpond", path = {heap:?} }} }}
        features.stacks = []
        profile.release = {{ codegen-units = 1, lto = true }}
        [workspace]
        "#
    );
    std::fs::write(out.join("Cargo.toml"), manifest)?;

    let mut cargo = Command::new(var("CARGO")?);
    cargo.current_dir(&out).args(["build", "--release", "--offline", "--target", &target, "--target-dir", "target"]);
    // The outer build's lints, flags and panic strategy are for the command, and its folders are locked.
    cargo.env_remove("RUSTC_WORKSPACE_WRAPPER").env("CARGO_ENCODED_RUSTFLAGS", "");
    cargo.env("CARGO_PROFILE_RELEASE_PANIC", "unwind").env("CARGO_BUILD_BUILD_DIR", out.join("target"));
    if let Some(linker) = var_os("RUSTC_LINKER") {
        cargo.arg("--config").arg(format!("target.{target}.linker={linker:?}"));
    }
    for (name, more_arguments) in [("EMBEDDED_LIBRARY", None), ("EMBEDDED_WITH_STACKS", Some("--features=stacks"))] {
        let library = out.join(name.to_lowercase()).join("libmillpond.so");
        std::fs::create_dir_all(out.join(name.to_lowercase()))?;
        // Clippy links nothing, and has a build script and a folder of its own.
        if cfg!(clippy) {
            std::fs::write(&library, [])?;
        } else if cargo.args(more_arguments).status()?.success() {
            std::fs::copy(out.join("target").join(&target).join("release/libmillpond.so"), &library)?;
        } else {
            return Err("libmillpond.so did not build".into());
        }
        println!("cargo::rustc-env={name}={}", library.display());
    }
    Ok(())
}
