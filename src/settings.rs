//! The `MILLPOND_*` variables, read once: when the heap is loaded, or else when a pool or a mark needs them.

use crate::os;
use crate::sync::{Relaxed, plain::AtomicU64, plain::Status};
use core::fmt::{self, Display};

const PREFIX: &str = "MILLPOND_";
/// Not a setting: `millpond run` puts the key of its socket here, in decimal.
pub const WATCHER: &str = "MILLPOND_WATCHER";

/// Nor is this: the command's process id and its descriptor of the job's board, with a comma between them.
pub const JOB_BOARD: &str = "_MILLPOND_JOB";
/// The forms of a size, for messages.
pub const SIZE_FORMS: &str = "a size such as 8GiB, 512Mi, 1.5GB, 900M or a number of bytes";

static WATCHER_KEY: AtomicU64 = AtomicU64::new(0);
static JOB_BOARD_PLACE: AtomicU64 = AtomicU64::new(0);

#[derive(Clone, Copy)]
enum Kind {
    Milliseconds,
    Switch,
    Size,
    /// Read from the environment where it is used.
    Path,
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
    value: AtomicU64,
}

/// Every setting.
pub static SETTINGS: [Setting; 6] = [
    Setting::new("MILLPOND_IDLE_MS", Kind::Milliseconds, "1000", "How long unused pages are kept for reuse"),
    Setting::new("MILLPOND_HUGE_PAGES", Kind::Switch, "on", "Use huge pages for memory that the program fills"),
    Setting::new("MILLPOND_HELPER_THREAD", Kind::Switch, "on", "Give memory back from a thread of its own"),
    Setting::new("MILLPOND_MEMORY_LIMIT", Kind::Size, "", "A limit for one process to steer by, as in 8GiB"),
    Setting::new("MILLPOND_SPILL", Kind::Path, "", "A folder for memory that does not fit under the limit"),
    Setting::new(
        "MILLPOND_SPILL_LIMIT",
        Kind::Size,
        "",
        "The most that spills, in place of leaving a fifth of the disk free",
    ),
];

pub(crate) fn idle_ms() -> u32 {
    SETTINGS[0].value.load(Relaxed) as u32
}

pub(crate) fn huge_pages() -> bool {
    SETTINGS[1].value.load(Relaxed) != 0
}

pub(crate) fn helper_thread() -> bool {
    SETTINGS[2].value.load(Relaxed) != 0
}

/// 0 for none.
pub(crate) fn memory_limit() -> usize {
    SETTINGS[3].value.load(Relaxed) as usize
}

pub(crate) fn set_memory_limit(bytes: usize) {
    load_settings();
    SETTINGS[3].value.store((bytes as u64).min(MAX_SIZE), Relaxed);
}

/// 0 for none. The heap's tests must not depend on how full the disk is.
pub(crate) fn spill_limit() -> usize {
    if cfg!(any(test, fuzzing)) { MAX_SIZE as usize } else { SETTINGS[5].value.load(Relaxed) as usize }
}

/// For a constructor: calls `visit` with the spill folder's path, if one is set.
pub(crate) fn with_spill_folder(mut visit: impl FnMut(&[u8])) {
    let visit_entry = |entry: &[u8]| {
        let value = entry.strip_prefix(SETTINGS[4].name.as_bytes()).and_then(|rest| rest.strip_prefix(b"="));
        value.into_iter().filter(|path| !path.is_empty()).for_each(&mut visit);
    };
    // SAFETY: whoever changes the environment promises that no other thread reads it meanwhile.
    unsafe { os::process::for_each_variable(visit_entry) };
}

/// The process that has the job's board open, and its descriptor.
pub(crate) fn job_board() -> Option<[u32; 2]> {
    Some(JOB_BOARD_PLACE.load(Relaxed)).filter(|&place| place != 0).map(|place| [(place >> 32) as u32, place as u32])
}

/// Whether the environment names a spill folder. For a constructor.
pub fn may_spill() -> bool {
    let mut has_folder = false;
    with_spill_folder(|_| has_folder = true);
    has_folder
}

/// Whether this process runs under `millpond run`, with something to report.
pub fn is_watched() -> bool {
    watcher().is_some()
}

pub(crate) fn watcher() -> Option<u64> {
    load_settings();
    Some(WATCHER_KEY.load(Relaxed)).filter(|&key| key != 0)
}

impl Setting {
    const fn new(name: &'static str, kind: Kind, default: &'static str, about: &'static str) -> Self {
        let value = kind.parse(default.as_bytes()).expect("a valid default");
        Self { name, about, default, kind, value: AtomicU64::new(value) }
    }
}

impl Kind {
    const fn parse(self, text: &[u8]) -> Option<u64> {
        match (self, text) {
            (Self::Size, b"") | (Self::Path, _) => Some(0),
            (Self::Size, _) => parse_size(text),
            (Self::Switch, b"on" | b"true" | b"1") => Some(1),
            (Self::Switch, b"off" | b"false" | b"0") => Some(0),
            (Self::Switch, _) => None,
            (Self::Milliseconds, _) => {
                let Ok(text) = str::from_utf8(text) else { return None };
                let Ok(number) = u32::from_str_radix(text, 10) else { return None };
                Some(number as u64)
            }
        }
    }

    fn expected(self) -> &'static str {
        match self {
            Self::Milliseconds => "a whole number of milliseconds below 2^32",
            Self::Switch => "on or off",
            Self::Size => SIZE_FORMS,
            Self::Path => "a path",
        }
    }
}

/// Any larger size is as good as none, and sums of sizes stay far from overflow.
const MAX_SIZE: u64 = 1 << 56;

/// One of [`SIZE_FORMS`], above 0. Units with an `i` are powers of 1024, and the others of 1000.
pub const fn parse_size(text: &[u8]) -> Option<u64> {
    let mut text = text.trim_ascii();
    let (mut number, mut divisor, mut has_point) = (0u128, 1u128, false);
    while let [first @ (b'0'..=b'9' | b'.'), rest @ ..] = text {
        match *first {
            _ if number > MAX_SIZE as u128 || divisor > MAX_SIZE as u128 => return None,
            b'.' if has_point => return None,
            b'.' => has_point = true,
            digit => {
                (number, divisor) = (10 * number + (digit - b'0') as u128, divisor * if has_point { 10 } else { 1 })
            }
        }
        text = rest;
    }
    let (power, rest) = match text.trim_ascii() {
        [b'k' | b'K', rest @ ..] => (1, rest),
        [b'm' | b'M', rest @ ..] => (2, rest),
        [b'g' | b'G', rest @ ..] => (3, rest),
        [b't' | b'T', rest @ ..] => (4, rest),
        [b'p' | b'P', rest @ ..] => (5, rest),
        rest => (0, rest),
    };
    let base: u128 = match rest {
        [] | [b'b' | b'B'] => 1000,
        [b'i' | b'I'] | [b'i' | b'I', b'b' | b'B'] if power > 0 => 1024,
        _ => return None,
    };
    let bytes = number * base.pow(power) / divisor;
    if bytes > 0 && bytes <= MAX_SIZE as u128 { Some(bytes as u64) } else { None }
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
                write!(f, "{name}=\"{}\" is not {}; ", shown(value), kind.expected())?;
                if default.is_empty() { write!(f, "it is ignored") } else { write!(f, "using the default, {default}") }
            }
        }
    }
}

/// `None` for a variable that is not meant as a setting.
fn parse<'a>(name: &'a [u8], value: &'a [u8]) -> Option<Result<(&'static Setting, u64), Mistake<'a>>> {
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
    static IS_LOADED: Status = Status::new();
    if IS_LOADED.get() == 0 {
        // SAFETY: whoever changes the environment promises that no other thread reads it meanwhile.
        let has_environment = unsafe { os::process::for_each_variable(apply) };
        IS_LOADED.set(has_environment.into());
    }
}

/// Applies one `NAME=value` entry of the environment.
fn apply(entry: &[u8]) {
    let mut parts = entry.splitn(2, |&byte| byte == b'=');
    let (name, value) = (parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
    if name == WATCHER.as_bytes() {
        WATCHER_KEY.store(str::from_utf8(value).ok().and_then(|key| key.parse().ok()).unwrap_or(0), Relaxed);
        os::memory::label_tables();
    }
    if name == JOB_BOARD.as_bytes() {
        let numbers = str::from_utf8(value).ok().and_then(|value| value.split_once(','));
        let [process, descriptor] =
            <[_; 2]>::from(numbers.unwrap_or_default()).map(|text| text.parse().unwrap_or(0u32));
        JOB_BOARD_PLACE.store(u64::from(process) << 32 | u64::from(descriptor), Relaxed);
    }
    match parse(name, value) {
        Some(Ok((setting, value))) => setting.value.store(value, Relaxed),
        Some(Err(mistake)) => os::report(format_args!("{mistake}")),
        None => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_has_one_of_the_named_forms() {
        let sizes =
            ["8GiB", "512Mi", "1.5GB", "900M", "4096", " 2 kib\r\n", ".5TiB"].map(|text| parse_size(text.as_bytes()));
        assert_eq!(sizes, [8 << 30, 512 << 20, 1_500_000_000, 900_000_000, 4096, 2048, 1 << 39].map(Some));
        for text in
            ["", "0", "-1", "GiB", "8 gigs", "1.2.3M", "8i", "0.1", "1e9", "99999999999999999999999999999999999999T"]
        {
            assert_eq!(parse_size(text.as_bytes()), None, "{text}");
        }
    }
}
