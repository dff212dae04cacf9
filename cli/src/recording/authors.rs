//! Telling the user's own code from that of libraries and runtimes, by paths and names.

use super::Place;
use millpond_probe::cpython::Author;

/// How names start in the libraries that stand between a program and its allocator. A program may use the same.
const RUNTIMES: &str = "std:: __gnu_cxx:: alloc:: core:: hashbrown:: Py _Py strdup strndup g_malloc g_realloc \
                        c10::alloc_cpu c10::DefaultCPUAllocator default_malloc default_calloc default_realloc";
/// The same for allocators' own functions, wherever their source is, and for those that start a program.
const ALLOCATORS: &str = "__rust __rdl_ __rg_ millpond:: __strdup __GI_ xmalloc xrealloc xcalloc __libc_start __clone";
/// Whole names of functions that start a program or a thread.
const ROOTS: &str = "_start start_thread clone clone3 thread_start execute_native_thread_routine";
/// Parts of the paths of other people's source files.
const LIBRARY_SOURCES: &str = "/usr/include/ /usr/local/include/ /usr/lib/ /include/c++/ /rustc/ /rust/deps/ /rustlib/ \
                               /registry/src/ /git/checkouts/ /site-packages/ /_deps/ /.conan /vcpkg_installed/ \
                               /third_party/ /third-party/";
/// Parts of the paths of installed libraries and programs.
const INSTALLED: &str = "/site-packages/ /dist-packages/ /lib/python3 /libstdc++ /libgcc_s";
const INTERPRETER: &str = "/libpython /bin/python /libc.so /ld-linux";

fn has_any(text: &str, parts: &str) -> bool {
    parts.split(' ').any(|part| text.contains(part))
}

/// Whether a file of code came with the system or a package.
pub fn is_installed(module: &str) -> bool {
    ["/lib", "/bin/", "/usr/lib", "/usr/bin/"].iter().any(|start| module.starts_with(start))
        || has_any(module, INSTALLED)
        || is_interpreter(module)
}

/// Whether a file of code is CPython's, or the C library's.
pub fn is_interpreter(module: &str) -> bool {
    has_any(module, INTERPRETER)
}

/// Whether a native frame only leads to the allocator, or to `main`.
pub fn is_plumbing(place: &Place) -> bool {
    // A C++ template's name starts with its return type, and a Rust trait method's with its type in a bracket.
    let name = place.function.as_deref().unwrap_or_default();
    let name = name.split(['<', '(']).find(|part| !part.is_empty()).unwrap_or(name);
    let name = name.split(" as ").find(|part| part.contains("::")).unwrap_or(name);
    let name = name.rsplit(' ').next().unwrap_or(name);
    let starts_with_any = |starts: &str| starts.split(' ').any(|start| name.starts_with(start));
    let is_in_runtime = |file: &str| file.starts_with("/rustc/") || file.contains("/include/c++/");
    starts_with_any(ALLOCATORS)
        || name.contains("::__rust_")
        || ROOTS.split(' ').any(|root| root == name)
        || place.file.as_deref().is_some_and(is_in_runtime)
        || (starts_with_any(RUNTIMES) && !has_users_source(place))
}

fn has_users_source(place: &Place) -> bool {
    let is_users = |(file, module): (&str, &str)| !(is_installed(module) || has_any(file, LIBRARY_SOURCES));
    place.line.is_some() && place.file.as_deref().zip(place.address.as_deref()).is_some_and(is_users)
}

/// Native code counts only where debug information gives its line.
pub fn is_users(place: &Place) -> bool {
    match place.address {
        Some(_) => has_users_source(place) && !is_plumbing(place),
        None => place.line.is_some() && (place.is_own || place.file.as_deref().map(Author::of) == Some(Author::User)),
    }
}

/// The path of an installed package's folder, with its last slash, or of a module that stands alone.
pub fn package(file: &str) -> Option<&str> {
    let start = file.rfind("-packages/")? + "-packages/".len();
    Some(file[start..].find('/').map_or(file, |len| &file[..=start + len]))
}

/// Which of a stack's Python frames is the user's line. Where no file is the user's, it is the innermost frame of
/// what was started: the text of `python -c`, or an installed package.
pub fn python_line(frames: &[&Place]) -> Option<usize> {
    let files = || frames.iter().map(|place| place.file.as_deref().unwrap_or_default());
    frames.iter().position(|place| is_users(place)).or_else(|| {
        let is_inline = files().next_back()? == "<string>" && !files().any(|file| file.ends_with("/spawn.py"));
        let program = if is_inline { "<string>" } else { files().rev().find_map(package).unwrap_or_default() };
        files().position(|file| file.starts_with(program))
    })
}

/// Whether the line of these Python frames is importing a library.
pub fn is_import(frames: &[&Place]) -> bool {
    let is_importer = |place: &&Place| place.file.as_deref().is_some_and(|file| file.starts_with("<frozen importlib"));
    frames[..python_line(frames).unwrap_or(0)].iter().any(is_importer)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn native_frames_are_told_apart_by_source_first() {
        let is_users = |(function, file): (&str, &str)| {
            let [function, file, address] = [function, file, "/opt/job/server+0x10"].map(|text| Some(text.to_owned()));
            is_users(&Place { function, file, address, line: Some(1), ..Place::default() })
        };
        let own = [("core::Engine::load()", "src/engine.cpp"), ("Pyramid::add", "a.cpp"), ("start_threads", "a.c")];
        let others = [
            ("__rustc::__rust_alloc", "src/main.rs"),
            ("<millpond::Millpond as core::alloc::GlobalAlloc>::alloc", "/src/millpond/src/lib.rs"),
            ("serde_json::read", "/home/ada/.cargo/registry/src/index/serde_json/read.rs"),
            ("Eigen::Matrix::resize", "/usr/include/eigen3/Matrix.h"),
        ];
        assert_eq!((own.map(is_users), others.map(is_users)), ([true; 3], [false; 4]));
    }

    #[test]
    fn a_program_with_no_file_of_its_own_still_has_a_line() {
        let line = |files: &[&str]| {
            let places: Vec<_> = files
                .iter()
                .map(|&file| Place { file: Some(file.into()), line: Some(1), ..Place::default() })
                .collect();
            python_line(&places.iter().collect::<Vec<_>>())
        };
        let [numpy, app] = ["/v/site-packages/numpy/core.py", "/v/site-packages/app/steps/load.py"];
        assert_eq!(line(&[numpy, "<string>", "/job/train.py", app]), Some(2));
        assert_eq!(line(&[numpy, "<string>", "<string>"]), Some(1));
        assert_eq!(line(&[numpy, app, "/v/site-packages/app/__main__.py", "<frozen runpy>"]), Some(1));
    }
}
