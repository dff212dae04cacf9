//! loom sees every acquire and release that ships: outside `sync`, only files on loom's own atomics may name one.

use std::fs;
use std::path::Path;

/// Their atomics are `sync::AtomicU32` and `sync::AtomicUsize`, and the heap's models run them.
const MODELLED: [&str; 3] = ["heap/small/bins.rs", "heap/small/mod.rs", "heap/large/cache.rs"];

fn check(path: &Path, root: &Path, found: &mut Vec<String>) {
    if path.is_dir() {
        return fs::read_dir(path).unwrap().for_each(|entry| check(&entry.unwrap().path(), root, found));
    }
    let (text, name) =
        (fs::read_to_string(path).unwrap(), path.strip_prefix(root).unwrap().to_str().unwrap().replace('\\', "/"));
    let is_ordering = |word: &str| ["Acquire", "Release", "AcqRel"].contains(&word);
    let has_ordering = |import: &str| import.split(|letter: char| !letter.is_alphanumeric()).any(is_ordering);
    let mut imports = text.split(';').filter(|item| item.contains("sync::"));
    if !name.starts_with("sync/") && name != "portable/sync.rs" && imports.any(has_ordering) {
        found.push(name);
    }
}

#[test]
fn only_modelled_files_order_memory() {
    let (root, mut found) = (Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), Vec::new());
    check(&root, &root, &mut found);
    found.retain(|name| !MODELLED.contains(&name.as_str()));
    assert_eq!(found, [""; 0]);
}
