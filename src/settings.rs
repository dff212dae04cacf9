//! The `MILLPOND_*` variables, read once: when the heap is loaded, or else when a pool or a mark needs them.

use crate::os;
use crate::sync::{
    Acquire, Relaxed, Release,
    plain::{AtomicBool, AtomicU32, AtomicU64},
};
use core::fmt::{self, Display};

const PREFIX: &str = "MILLPOND_";
/// Not a setting: `millpond run` puts the key of its socket here, in decimal.
pub const WATCHER: &str = "MILLPOND_WATCHER";

static WATCHER_KEY: AtomicU64 = AtomicU64::new(0);

#[derive(Clone, Copy)]
enum Kind {
    Milliseconds,
    Switch,
}

/// One variable.
pub struct Setting {
    /// The whole name.
    pub name: &'static str,
    /// What it controls, in a line.
    pub about: &'static str,
    /// The default, as a user would write it.
    pub default: &'static str,
    kind: Kind,
    value: AtomicU32,
}

/// Every setting.
pub static SETTINGS: [Setting; 3] = [
    Setting::new("MILLPOND_IDLE_MS", Kind::Milliseconds, "1000", "How long unused pages are kept for reuse"),
    Setting::new("MILLPOND_HUGE_PAGES", Kind::Switch, "on", "Use huge pages for memory that the program fills"),
    Setting::new("MILLPOND_HELPER_THREAD", Kind::Switch, "on", "Give memory back from a thread of its own"),
];

pub(crate) fn idle_ms() -> u32 {
    SETTINGS[0].value.load(Relaxed)
}

pub(crate) fn huge_pages() -> bool {
    SETTINGS[1].value.load(Relaxed) != 0
}

pub(crate) fn helper_thread() -> bool {
    SETTINGS[2].value.load(Relaxed) != 0
}

pub(crate) fn watcher() -> Option<u64> {
    load_settings();
    Some(WATCHER_KEY.load(Relaxed)).filter(|&key| key != 0)
}

impl Setting {
    const fn new(name: &'static str, kind: Kind, default: &'static str, about: &'static str) -> Self {
        let value = kind.parse(default.as_bytes()).expect("a valid default");
        Self { name, about, default, kind, value: AtomicU32::new(value) }
    }
}

impl Kind {
    const fn parse(self, text: &[u8]) -> Option<u32> {
        match (self, text) {
            (Self::Switch, b"on" | b"true" | b"1") => Some(1),
            (Self::Switch, b"off" | b"false" | b"0") => Some(0),
            (Self::Switch, _) => None,
            (Self::Milliseconds, _) => {
                let Ok(text) = str::from_utf8(text) else { return None };
                let Ok(number) = u32::from_str_radix(text, 10) else { return None };
                Some(number)
            }
        }
    }

    fn expected(self) -> &'static str {
        match self {
            Self::Milliseconds => "a whole number of milliseconds below 2^32",
            Self::Switch => "on or off",
        }
    }
}

enum Mistake<'a> {
    Name(&'a [u8]),
    Value(&'static Setting, &'a [u8]),
}

impl Display for Mistake<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fn shown(text: &[u8]) -> impl Display {
            text[..text.len().min(64)].escape_ascii()
        }
        match self {
            Self::Name(name) => {
                write!(f, "{} is not a setting and is ignored; the settings and their defaults are", shown(name))?;
                SETTINGS.iter().try_for_each(|setting| write!(f, " {}={}", setting.name, setting.default))
            }
            Self::Value(Setting { name, kind, default, .. }, value) => {
                write!(f, "{name}=\"{}\" is not {}; using the default, {default}", shown(value), kind.expected())
            }
        }
    }
}

/// `None` for a variable that is not meant as a setting.
fn parse<'a>(name: &'a [u8], value: &'a [u8]) -> Option<Result<(&'static Setting, u32), Mistake<'a>>> {
    name.strip_prefix(PREFIX.as_bytes()).filter(|_| name != WATCHER.as_bytes())?;
    let Some(setting) = SETTINGS.iter().find(|setting| setting.name.as_bytes() == name) else {
        return Some(Err(Mistake::Name(name)));
    };
    Some(setting.kind.parse(value).map(|value| (setting, value)).ok_or(Mistake::Value(setting, value)))
}

/// Whether [`load_settings`] with this variable set prints a complaint.
pub fn is_mistaken(name: &[u8], value: &[u8]) -> bool {
    matches!(parse(name, value), Some(Err(_)))
}

/// Reads the variables and reports the mistaken ones, unless that has been done. It does not allocate.
pub fn load_settings() {
    static IS_LOADED: AtomicBool = AtomicBool::new(false);
    if !IS_LOADED.load(Acquire) {
        // SAFETY: whoever changes the environment promises that no other thread reads it meanwhile.
        let has_environment = unsafe { os::process::for_each_variable(apply) };
        IS_LOADED.store(has_environment, Release);
    }
}

/// Applies one `NAME=value` entry of the environment.
fn apply(entry: &[u8]) {
    let mut parts = entry.splitn(2, |&byte| byte == b'=');
    let (name, value) = (parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
    if name == WATCHER.as_bytes() {
        WATCHER_KEY.store(str::from_utf8(value).ok().and_then(|key| key.parse().ok()).unwrap_or(0), Relaxed);
    }
    match parse(name, value) {
        Some(Ok((setting, value))) => setting.value.store(value, Relaxed),
        Some(Err(mistake)) => os::report(format_args!("{mistake}")),
        None => {}
    }
}
