//! The one `MILLPOND_*` variable that counts on other systems.

const DEFAULT_IDLE_MS: u32 = 1000;

pub(crate) fn idle_ms() -> u32 {
    let Some(text) = std::env::var_os("MILLPOND_IDLE_MS") else { return DEFAULT_IDLE_MS };
    text.to_str().and_then(|text| text.parse().ok()).unwrap_or_else(|| {
        eprintln!("millpond: MILLPOND_IDLE_MS={text:?} is not a whole number below 2^32; using {DEFAULT_IDLE_MS}");
        DEFAULT_IDLE_MS
    })
}
