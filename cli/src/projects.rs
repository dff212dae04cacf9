//! Which installed packages are the user's own. In most images the project lies in `site-packages`, among its libraries.

use crate::kernel::listing;
use crate::recording::{Place, Recording, authors};
use crate::sources;
use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::Path;

/// An image that has more packages than this from local wheels got its libraries that way too.
const MOST_LOCAL_WHEELS: usize = 3;

#[derive(Clone, Default, clap::Args)]
#[group(skip)]
pub struct Options {
    /// Take this installed package for your own code. One that was installed from a local folder or wheel counts anyway
    #[arg(long, value_name = "PACKAGE", value_delimiter = ',')]
    pub own: Vec<String>,
}

#[derive(Default)]
pub struct Projects {
    named: Vec<String>,
    /// By the path of a package.
    known: HashMap<String, bool>,
}

/// As package names are compared, and without any submodule or ending.
fn normal(name: &str) -> String {
    name.trim().split('.').next().unwrap_or_default().replace('-', "_").to_lowercase()
}

fn name_of(package: &str) -> String {
    normal(&Path::new(package).file_name().unwrap_or_default().to_string_lossy())
}

/// The key in an installer's `direct_url.json` that says what kind of local source it used.
fn local_source(metadata: &Path) -> Option<&'static str> {
    let origin: serde_json::Value = serde_json::from_slice(&fs::read(metadata.join("direct_url.json")).ok()?).ok()?;
    // conda's packages keep the record of their own build.
    let is_conda = fs::read_to_string(metadata.join("INSTALLER")).is_ok_and(|name| name.trim() == "conda");
    let is_local = origin["url"].as_str()?.starts_with("file:") && !is_conda;
    ["dir_info", "archive_info"].into_iter().find(|kind| is_local && origin.get(kind).is_some())
}

/// Whether it was installed from this machine's files, or was copied in with no installer.
fn is_local(package: &Path) -> Option<bool> {
    let (folder, file_name) = (package.parent().filter(|_| package.exists())?, package.file_name()?.to_str()?);
    let is_metadata =
        |path: &std::path::PathBuf| path.extension().is_some_and(|kind| kind == "dist-info" || kind == "egg-info");
    let mut all: Vec<_> = listing::entries(folder).map(|entry| entry.path()).filter(is_metadata).collect();
    let lists_it = |metadata: &&std::path::PathBuf| {
        let lines = |list| fs::read_to_string(metadata.join(list)).unwrap_or_default();
        lines("top_level.txt").lines().any(|line| normal(line) == normal(file_name))
            || lines("RECORD").lines().any(|line| line.split(['/', ',']).next() == Some(file_name))
    };
    // The one with its own name nearly always has it, and saves reading the others.
    all.sort_by_key(|path| {
        !path.file_name().unwrap_or_default().to_string_lossy().to_lowercase().starts_with(&normal(file_name))
    });
    let Some(metadata) = all.iter().find(lists_it) else {
        let has_other_installer =
            folder.starts_with("/usr/lib") || folder.ancestors().take(4).any(|up| up.join("conda-meta").exists());
        return Some(!has_other_installer);
    };
    let wheels = || all.iter().filter(|other| local_source(other) == Some("archive_info")).count();
    Some(
        local_source(metadata).is_some_and(|kind| kind == "dir_info" || wheels() <= MOST_LOCAL_WHEELS)
            && name_of(file_name) != "millpond",
    )
}

impl Projects {
    pub fn new(options: &Options) -> Self {
        Self { named: options.own.iter().map(|name| normal(name)).collect(), known: HashMap::new() }
    }

    /// Whether a file of Python code is in one of the user's installed packages.
    pub fn has(&mut self, file: &str) -> bool {
        let Some(package) = authors::package(file) else { return false };
        self.known.get(package).copied().unwrap_or_else(|| {
            let is_own = self.named.contains(&name_of(package)) || is_local(Path::new(package)) == Some(true);
            *self.known.entry(package.to_owned()).or_insert(is_own)
        })
    }
}

/// What each of a site's stacks held when all of them held `kib`, by how they changed between their last two records.
fn split(recording: &Recording, site: u32, kib: u32) -> Vec<(u32, u32)> {
    let Some((last_kib, last)) = recording.parts.get(&site) else { return vec![(site, kib)] };
    let (first_kib, first) = recording.earlier_parts.get(&site).cloned().unwrap_or_default();
    let progress = (f64::from(kib) - f64::from(first_kib)) / (f64::from(*last_kib) - f64::from(first_kib)).max(1.0);
    let estimate = |&(stack, now): &(u32, u32)| {
        let then = first.iter().find(|part| part.0 == stack).map_or(0.0, |part| f64::from(part.1));
        (stack, (then + (f64::from(now) - then) * progress).max(0.0))
    };
    let parts: Vec<_> = last.iter().map(estimate).collect();
    let scale = (f64::from(kib) / parts.iter().map(|part| part.1).sum::<f64>().max(1.0)).min(1.0);
    parts.into_iter().map(|(stack, part)| (stack, (part * scale) as u32)).collect()
}

/// Makes more packages the user's, after the run. The sites that then have several lines are divided between those.
pub fn claim(recording: &mut Recording, options: &Options) {
    if options.own.is_empty() {
        return;
    }
    let package_of = |place: &Place| place.file.as_deref().and_then(authors::package).map(name_of);
    for name in
        options.own.iter().filter(|name| !recording.places.iter().any(|place| package_of(place) == Some(normal(name))))
    {
        recording.notes.push(format!("--own {name} changes nothing: no code of such a package was seen to allocate."));
    }
    let mut claimed = Vec::new();
    for (number, place) in (0..).zip(&mut recording.places) {
        if !place.is_own && options.own.iter().any(|name| package_of(place) == Some(normal(name))) {
            place.is_own = true;
            sources::add_source(place);
            claimed.push(number);
        }
    }
    let is_claimed = |site: u32| recording.sites[site as usize].places.iter().any(|place| claimed.contains(place));
    let divided: Vec<_> = recording
        .parts
        .iter()
        .filter(|(_, parts)| parts.1.iter().any(|part| is_claimed(part.0)))
        .map(|(&site, _)| site)
        .collect();
    let before = recording.clone();
    let divide = |rows: &mut Vec<(u32, u32)>| {
        let mut sums = BTreeMap::<u32, u32>::new();
        for &(site, kib) in rows.iter() {
            let parts = if divided.contains(&site) { split(&before, site, kib) } else { vec![(site, kib)] };
            parts.into_iter().for_each(|(stack, kib)| {
                *sums.entry(stack).or_default() = sums.get(&stack).unwrap_or(&0).saturating_add(kib)
            });
        }
        *rows = sums.into_iter().collect();
    };
    recording.frames.iter_mut().for_each(|frame| divide(&mut frame.sites));
    recording.peak.iter_mut().for_each(|peak| divide(&mut peak.sites));
    for search in &mut recording.searches {
        search.holders.iter_mut().map(|holder| &mut holder.sites).chain([&mut search.sites]).for_each(divide);
    }
    recording.parts.retain(|site, _| !divided.contains(site));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_package_is_the_users_if_it_came_from_this_machine_or_is_named() {
        let root = tempfile::tempdir().unwrap();
        let folder = root.path().join("site-packages");
        let install = |package: &str, files: &[(&str, &str)]| {
            let metadata = folder.join(format!("other_name_{package}-1.0.dist-info"));
            fs::create_dir_all(folder.join(package)).and_then(|()| fs::create_dir(&metadata)).unwrap();
            fs::write(metadata.join("RECORD"), format!("{package}/__init__.py,,\n")).unwrap();
            files.iter().for_each(|(name, text)| fs::write(metadata.join(name), text).unwrap());
        };
        let built_here = ("direct_url.json", r#"{"url": "file:///src", "dir_info": {}}"#);
        install("project", &[built_here]);
        install("wheel", &[("direct_url.json", r#"{"url": "file:///a.whl", "archive_info": {}}"#)]);
        install("private_one", &[]);
        install("library", &[]);
        install("from_conda", &[built_here, ("INSTALLER", "conda\n")]);
        install("from_web", &[("direct_url.json", r#"{"url": "https://example.org/a.whl", "archive_info": {}}"#)]);
        fs::create_dir(folder.join("copied")).unwrap();

        let mut projects = Projects::new(&Options { own: vec!["Private-One".into()] });
        let mut has = |package: &str| projects.has(&format!("{}/{package}/a.py", folder.display()));
        assert_eq!(["project", "wheel", "private_one", "copied"].map(&mut has), [true; 4]);
        assert_eq!(["library", "from_conda", "from_web", "missing"].map(&mut has), [false; 4]);
    }
}
