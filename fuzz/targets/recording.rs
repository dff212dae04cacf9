//! Any file gives an error or a whole report.

#![no_main]
#![allow(dead_code, unused_imports)]

#[path = "../../cli/src/recording/mod.rs"]
mod recording;
#[path = "../../cli/src/report/mod.rs"]
mod report;
#[path = "../../cli/src/terminal.rs"]
mod terminal;
#[path = "../../cli/src/verdict/mod.rs"]
mod verdict;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(recording) = recording::read(bytes) {
        let report = report::Report::new(&recording);
        assert!(!report.lines().is_empty() && report.html().matches("<script").count() == 1);
        serde_json::from_str::<serde_json::Value>(&report.json()).unwrap();
    }
});
