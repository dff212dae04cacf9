//! Once the library is loaded, this name makes the loader answer every search for the driver with it.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libcuda.so");
}
