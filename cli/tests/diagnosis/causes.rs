//! A real program for each kind of memory that has to be seen. The rules are judged on recordings, in `tests/verdicts`.

use crate::support::Bench;

const RATE: &str = "/verdict/bytes_per_second";

pub fn shared_pages_count_once() {
    Bench::new().run("./causes 2 share").is("too_short").is_near("/peak_bytes", 205.0).is_near("/final_bytes", 205.0);
}

pub fn a_leak_has_a_rate_a_process_and_a_deadline() {
    let said = Bench::new().run("--no-stacks ./causes 4 in_worker leak");
    let verdict = &said.is("leak").is_near(RATE, 9.8).has("--no-stacks").has("At this rate").json["verdict"];
    assert!(verdict["process"]["forked"] == true && verdict["second"].is_null(), "{verdict}");
    let bytes = verdict["seconds_to_limit"].as_f64().unwrap() * verdict["bytes_per_second"].as_f64().unwrap();
    assert!((bytes / verdict["limit"]["free_bytes"].as_f64().unwrap() - 1.0).abs() < 1e-6);
}

pub fn a_spike_is_named_whether_or_not_the_job_survives() {
    let passed = Bench::new().run("./causes 8 flat spike");
    passed.is("spike").leads_with("causes.c", "the spike").is_near("/peak/sites/0/bytes", 120.0);
    let killed = Bench::new().run("./causes 4 flat last_spike die");
    killed.is("spike").leads_with("causes.c", "the spike");
    assert!(killed.text.starts_with("millpond: killed") && killed.json["verdict"]["out_of_memory"]["how"] == "sigkill");
}

pub fn threads_are_named_by_the_line_that_starts_them() {
    let said = Bench::new().run("./causes 4 start_threads join_threads");
    said.is("threads").leads_with("causes.c", "the threads").has("100% of the new ones");
}

pub fn filling_an_old_block_is_neither_a_leak_nor_outside_the_heap() {
    Bench::new().run("./causes 6 fill_buffer").is("too_short").has("fills blocks that it allocated earlier");
}

pub fn survivors_fragment_their_class() {
    let said = Bench::new().run("./causes 5 fragment");
    let classes = said.is("fragmentation").json["classes"].as_array().unwrap();
    assert_eq!(classes.iter().max_by_key(|class| class["stranded_bytes"].as_u64()).unwrap()["size"], 256);
}

pub fn writing_workers_copy_their_parent() {
    Bench::new().run("./causes 5 copy").is("copy_on_write").is_near(RATE, 25.0).has("and 1 more");
}

pub fn segments_pile_up_in_every_form() {
    let forms = [
        ("map_shared", "Shared memory grows"),
        ("hold_segment", "memfd:batch"),
        ("hold_empty_segment", "Descriptors of shared segments"),
        ("leave_segment", "/dev/shm/millpond-test"),
        ("leave_system_v_segment", "System V segment"),
    ];
    std::thread::scope(|scope| {
        for (form, words) in forms {
            scope.spawn(move || _ = Bench::new().run(&format!("./causes 5 {form}")).is("shared_memory").has(words));
        }
        // These are not its segments.
        let neighbour = Bench::new().run("./causes 5 swing");
        assert!(!neighbour.text.contains("shared_memory"), "{}", neighbour.text);
    });
}

pub fn mapped_files_are_no_leak() {
    let said = Bench::new().run("./causes 8 map_file");
    assert!(said.is("file_cache").has("dataset.bin").json["verdict"]["seconds_to_limit"].is_null());
}

pub fn gpu_memory_comes_from_nvml() {
    let bench = Bench::new();
    bench.build("cc", "nvml.c", "-shared -fPIC -o libnvidia-ml.so.1");
    let said = bench.finish(bench.millpond("run --json out.json ./causes 5 use_gpu").env("LD_LIBRARY_PATH", "."));
    said.is("device").is_near(RATE, 50.0).has("the GPU's memory (80.0 GiB)");
}

pub fn a_library_loaded_later_is_named_and_demangled() {
    let bench = Bench::new();
    bench.build("c++", "plugin.cpp", "-shared -fPIC -O2 -g -fomit-frame-pointer -o plugin.so");
    let said = bench.run("./causes 4 call_plugin");
    said.is("leak").blames("frames", "loader::Cache<float>::remember(int)", "plugin.cpp", "the leak");
    // It allocates 10 MB a second, and the estimate rests on some 50 random samples.
    let rate = said.has("call_plugin at").json["sites"][0]["bytes_per_second"].as_f64().unwrap();
    assert!((3e6..2e7).contains(&rate), "{rate}");
}

pub fn rust_names_are_demangled() {
    let bench = Bench::new();
    bench.build("rustc", "leak.rs", "-g -O -o leak");
    bench.run("./leak").is("leak").blames("frames", "leak::hoard", "leak.rs", "the leak");
}

/// This test program, which has millpond as its global allocator, is the job.
pub fn a_rust_program_shows_its_own_heap_and_pools() {
    let bench = Bench::new();
    let said =
        bench.finish(bench.millpond("run --json out.json").arg(std::env::current_exe().unwrap()).arg("--be-the-job"));
    assert!(said.is("leak").is_near(RATE, 25.0).json["verdict"]["second"].is_null(), "{}", said.text);
    assert_eq!(said.json["marks"][0]["label"], "start");
    for function in ["keep_vector", "keep_buffer"] {
        let is_it = |site: &&serde_json::Value| site["frames"].to_string().contains(function);
        let site = said.json["sites"].as_array().unwrap().iter().find(is_it);
        assert!(site.is_some_and(|site| site["share"].as_f64().unwrap() > 0.25), "{function}:\n{}", said.text);
    }
}
