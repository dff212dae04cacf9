//! The page's one script, which adds zooming and searching, and the policy that lets nothing else run.

use super::Label;
use maud::{Markup, PreEscaped, html};

/// It is the same on every page. All that it knows of a run, it reads from the page's elements, and it sets only text.
const SCRIPT: &str = include_str!("page.js");
/// Its SHA-256 in base 64. The test below prints the new one after a change.
const HASH: &str = "mmJ6STYrFadEAidUWrKYQB6alNv70+lQNyeYAOiQMv8=";

pub(super) fn policy() -> String {
    format!(
        "default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{HASH}'; base-uri 'none'; form-action 'none'; \
         require-trusted-types-for 'script'"
    )
}

/// They stay hidden unless the script runs.
pub(super) fn tools(marks: &[Label]) -> Markup {
    let buttons =
        [("in", "Zoom in"), ("out", "Zoom out"), ("earlier", "Earlier"), ("later", "Later"), ("whole", "Whole run")];
    html! {
        nav #tools hidden {
            input type="search" aria-label="Search" placeholder="Search for a function, file, process or mark";
            @for (name, text) in buttons { button name=(name) { (text) } }
            output .aside { "Drag across a chart to zoom in on that time. Click a frame of a flame graph to zoom in on it." }
        }
        #marks hidden { @for mark in marks { data value=(mark.seconds) { (mark.label) } } }
    }
}

/// For the end of the page.
pub(super) fn element() -> Markup {
    html! { script { (PreEscaped(SCRIPT)) } }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_policy_has_the_hash_of_the_script() {
        let program = "import base64, hashlib, sys; print(base64.b64encode(hashlib.sha256(sys.argv[1].encode()).digest()).decode())";
        let output = std::process::Command::new("python3").args(["-c", program, SCRIPT]).output().unwrap();
        assert_eq!(String::from_utf8_lossy(&output.stdout).trim(), HASH);
    }
}
