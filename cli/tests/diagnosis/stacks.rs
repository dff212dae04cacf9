//! Sampling on stacks, and beside locks, that make other unwinders fault or wait.

use crate::support::{Bench, line_of};
use std::process::Command;

pub fn awkward_stacks_do_no_harm_and_still_have_their_lines() {
    let bench = Bench::new();
    bench.build("cc", "stacks.c", "-o stacks -O1 -g -fno-builtin -fomit-frame-pointer -pthread -ldl");
    for (name, frame) in [("small", 200), ("large", 3000)] {
        bench.build(
            "cc",
            "stacks.c",
            &format!("-o {name}.so -DPLUGIN={frame} -O1 -fno-builtin -fomit-frame-pointer -shared -fPIC"),
        );
    }
    let cases = String::from_utf8(Command::new(bench.path("stacks")).output().unwrap().stdout).unwrap();
    assert!(cases.lines().count() >= 7);
    for case in cases.lines() {
        let said = bench.run(&format!("./stacks {case}"));
        assert!(said.has("finished").output.status.success(), "{case}: {}", said.text);
        let site = &said.json["peak"]["sites"][0];
        // The plugin has no debug information, so the line is that of the first function outside it.
        let marker = if case == "unloaded" { "dlsym(plugin" } else { "the kept blocks" };
        assert_eq!(site["line"]["line"], line_of("stacks.c", marker), "{case}: {site:#}");
        let outer = match case {
            "unloaded" => ["main", "reload"],
            "in_handler" => ["main"; 2],
            "main_has_ended" => ["outlive_main"; 2],
            _ => ["keep"; 2],
        };
        let frames = site["frames"].as_array().unwrap();
        assert!(frames.iter().any(|frame| outer.iter().any(|name| frame["function"] == *name)), "{case}: {site:#}");
    }
}
