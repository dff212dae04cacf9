//! Serving the last sample to Prometheus.

use crate::observe::{Latest, Snapshot};
use crate::recording::Gauge;
use crate::terminal::{plain, say};
use anyhow::{Context, Result};
use millpond::__private::watch::Origin;
use millpond::Prometheus;
use std::net::{Ipv4Addr, TcpListener};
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
pub fn serve(listener: TcpListener) -> Latest {
    let latest = Latest::default();
    let shared = latest.clone();
    let _ = std::thread::Builder::new().spawn(move || {
        let Ok(server) = Server::from_listener(listener, None) else { return };
        let kind: Header = "Content-Type: text/plain; version=0.0.4; charset=utf-8".parse().expect("a valid header");
        for request in server.incoming_requests() {
            let response = match request.url().split('?').next() {
                Some("/metrics" | "/") => {
                    let snapshot = shared.lock().clone();
                    Response::from_string(page(&snapshot))
                }
                _ => Response::from_string("Not found. The metrics are at /metrics.\n").with_status_code(404),
            };
            let _ = request.respond(response.with_header(kind.clone()));
        }
    });
    latest
}

fn page(Snapshot { total, processes, readings }: &Snapshot) -> String {
    let mut page = Prometheus::new();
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
