//! Serving the last sample to Prometheus.

use crate::observe::{Latest, Progress, Snapshot};
use crate::recording::{Gauge, Recording};
use crate::terminal::{plain, say};
use crate::verdict::{self, Kind, Verdict};
use anyhow::{Context, Result};
use millpond::__private::watch::Origin;
use millpond::Prometheus;
use std::net::{Ipv4Addr, TcpListener};
use strum::VariantNames;
use tiny_http::{Header, Response, Server};

/// `address` is a host and a port, or a bare port on loopback.
pub fn listen(address: &str) -> Result<TcpListener> {
    let listener = match address.parse::<u16>() {
        Ok(port) => TcpListener::bind((Ipv4Addr::LOCALHOST, port)),
        Err(_) => TcpListener::bind(address),
    };
    let listener = listener.with_context(|| format!("cannot serve metrics on {address:?}"))?;
    say(format_args!("metrics at http://{}/metrics", listener.local_addr()?));
    Ok(listener)
}

/// Answers from threads that last as long as the process.
pub fn serve(listener: TcpListener, latest: Latest, progress: Progress) {
    let _ = std::thread::Builder::new().spawn(move || {
        let Ok(server) = Server::from_listener(listener, None) else { return };
        let kind: Header = "Content-Type: text/plain; version=0.0.4; charset=utf-8".parse().expect("a valid header");
        for request in server.incoming_requests() {
            let (path, query) = request.url().split_once('?').unwrap_or((request.url(), ""));
            let response = match path {
                "/metrics" | "/" => {
                    let (snapshot, mut page) = (latest.lock().clone(), Prometheus::new());
                    progress.recording().inspect(|recording| add_verdict(&mut page, recording));
                    // Most of a page would be size classes.
                    let wants_classes = query.split(['&', '=']).any(|word| word == "classes");
                    let is_wanted =
                        |line: &&str| wants_classes || !line.split('{').next().unwrap_or_default().contains("_class_");
                    Response::from_string(
                        with_sizes(page, &snapshot).split_inclusive('\n').filter(is_wanted).collect::<String>(),
                    )
                }
                _ => Response::from_string("Not found. The metrics are at /metrics.\n").with_status_code(404),
            };
            let _ = request.respond(response.with_header(kind.clone()));
        }
    });
}

fn add_verdict(page: &mut Prometheus, recording: &Recording) {
    let Verdict { first, second, kinds, seconds_to_limit, .. } = verdict::judge(recording);
    for name in Kind::VARIANTS {
        let is_found = kinds.iter().any(|kind| kind.to_string() == *name);
        page.__sample("verdict", "1 for each kind that the run so far shows.", &[("kind", name)], u8::from(is_found));
    }
    let faults = [first].into_iter().chain(second).filter(|finding| finding.kind.is_fault());
    let rate = faults.filter_map(|finding| finding.bytes_per_second).fold(0.0, |sum, rate| sum + rate);
    page.__sample("growth_bytes_per_second", "How fast the verdict's causes grow.", &[], rate);
    let seconds = seconds_to_limit.map_or("+Inf".to_owned(), |seconds| seconds.to_string());
    page.__sample("seconds_to_limit", "The time until they have used up a limit.", &[], seconds);
    for limit in recording.frames.last().into_iter().flat_map(|frame| &frame.limits) {
        let of = format!("{:?}", limit.of).to_lowercase();
        page.__sample(
            "limit_bytes",
            "The nearest limit on the host, on a GPU and on the spill folder.",
            &[("of", &of)],
            limit.bytes,
        );
        page.__sample("limit_free_bytes", "What is left of it.", &[("of", &of)], limit.free_bytes);
    }
}

fn with_sizes(mut page: Prometheus, Snapshot { total, processes, readings }: &Snapshot) -> String {
    let others =
        [(Gauge::Resident, "resident", "resident memory"), (Gauge::Device, "device", "GPU memory"), Gauge::SPILLED];
    for (term, name, about) in others.into_iter().chain(Gauge::TERMS) {
        let about = format!("Bytes of {about}, with shared pages counted once.");
        page.__sample(&format!("tree_{name}_bytes"), &about, &[], total.get(term));
    }
    for (id, program, gauges) in processes {
        let (id, rank) = (id.to_string(), program.rank.map(|rank| rank.to_string()).unwrap_or_default());
        let labels = [("pid", &*id), ("command", &plain(&program.command)), ("rank", &rank)];
        page.__sample("process_info", "A process of the tree.", &labels, 1);
        for (name, about, gauge) in [
            ("process_resident_bytes", "Its part of the tree's resident bytes.", Gauge::Resident),
            ("process_threads", "Its threads.", Gauge::Threads),
            ("process_open_fds", "Its open descriptors.", Gauge::Descriptors),
        ] {
            page.__sample(name, about, &labels[..1], gauges.get(gauge));
        }
    }
    for (id, board, reading) in readings {
        let (id, board) = (id.to_string(), board.to_string());
        let memory = match reading.origin {
            Origin::Heap => {
                page.__heap(&[("pid", &id), ("heap", &board)], &reading.stats.memory);
                continue;
            }
            Origin::HostPool => "host",
            Origin::SharedPool => "shared",
            Origin::DevicePool => "device",
        };
        page.__pool(&[("pid", &id), ("pool", &board), ("memory", memory)], &reading.stats);
    }
    page.to_string()
}
