//! Sets `cfg(native)` on the systems that have the real heap and every kind of pool. The others get `src/portable`.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let target = |key: &str| std::env::var(format!("CARGO_CFG_TARGET_{key}")).expect("cargo sets it");
    if target("OS") == "linux" && matches!(&*target("ARCH"), "x86_64" | "aarch64") && target("POINTER_WIDTH") == "64" {
        println!("cargo::rustc-cfg=native");
    }
}
