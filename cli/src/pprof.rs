//! The peak and the growth in pprof's format: `profile.proto`, gzipped.

use crate::recording::Place;
use crate::report::Report;
use crate::terminal;
use crate::verdict::words;
use flate2::{Compression, read::GzDecoder, write::GzEncoder};
use prost::Message;
use std::collections::HashMap;
use std::io::{self, Read, Write};

/// Those of every profile of ours.
const FIRST_STRINGS: [&str; 4] = ["", "bytes", "peak", "growth"];
const MAX_BYTES: u64 = 256 << 20;

#[derive(Message)]
struct Profile {
    #[prost(message, repeated, tag = "1")]
    sample_types: Vec<ValueType>,
    #[prost(message, repeated, tag = "2")]
    samples: Vec<Sample>,
    #[prost(message, repeated, tag = "4")]
    locations: Vec<Location>,
    #[prost(message, repeated, tag = "5")]
    functions: Vec<Function>,
    /// All other text is an index into this.
    #[prost(string, repeated, tag = "6")]
    strings: Vec<String>,
    #[prost(uint64, tag = "10")]
    duration_nanos: u64,
    #[prost(uint64, tag = "14")]
    default_sample_type: u64,
}

#[derive(Message)]
struct ValueType {
    #[prost(uint64, tag = "1")]
    name: u64,
    #[prost(uint64, tag = "2")]
    unit: u64,
}

#[derive(Message)]
struct Sample {
    /// Innermost first.
    #[prost(uint64, repeated, tag = "1")]
    locations: Vec<u64>,
    #[prost(uint64, repeated, tag = "2")]
    values: Vec<u64>,
}

#[derive(Message)]
struct Location {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(message, repeated, tag = "4")]
    lines: Vec<Line>,
}

#[derive(Message)]
struct Line {
    #[prost(uint64, tag = "1")]
    function: u64,
    #[prost(uint32, tag = "2")]
    line: u32,
}

#[derive(Message)]
struct Function {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "2")]
    name: u64,
    #[prost(uint64, tag = "4")]
    file: u64,
}

#[derive(Default)]
struct Builder {
    profile: Profile,
    strings: HashMap<String, u64>,
    locations: HashMap<Place, u64>,
}

impl Builder {
    fn string(&mut self, text: &str) -> u64 {
        *self.strings.entry(text.to_owned()).or_insert_with(|| {
            self.profile.strings.push(terminal::plain(text));
            self.profile.strings.len() as u64 - 1
        })
    }

    /// Each has a function of its own, with the same id. Readers merge functions by name.
    fn location(&mut self, place: Place) -> u64 {
        self.locations.get(&place).copied().unwrap_or_else(|| {
            let id = self.profile.locations.len() as u64 + 1;
            let name = self.string(&place.function.clone().unwrap_or_else(|| words::location(&place)));
            let file = self.string(place.file.as_deref().unwrap_or_default());
            self.profile.functions.push(Function { id, name, file });
            self.profile
                .locations
                .push(Location { id, lines: vec![Line { function: id, line: place.line.unwrap_or(0) }] });
            *self.locations.entry(place).or_insert(id)
        })
    }
}

pub fn is_ours(file: impl Read) -> bool {
    let mut bytes = Vec::new();
    let profile =
        GzDecoder::new(file).take(MAX_BYTES).read_to_end(&mut bytes).ok().and_then(|_| Profile::decode(&*bytes).ok());
    profile.is_some_and(|profile| profile.strings.iter().take(FIRST_STRINGS.len()).eq(FIRST_STRINGS))
}

pub fn encode(report: &Report) -> io::Result<Vec<u8>> {
    let mut builder = Builder::default();
    let [_, unit, peak, growth] = FIRST_STRINGS.map(|text| builder.string(text));
    for (column, samples) in [report.peak_samples(), report.growth_samples()].into_iter().enumerate() {
        for (frames, bytes) in samples {
            let locations = frames.into_iter().map(|place| builder.location(place)).collect();
            let values = (0..2).map(|index| if index == column { bytes } else { 0 }).collect();
            builder.profile.samples.push(Sample { locations, values });
        }
    }
    let profile = Profile {
        sample_types: [peak, growth].map(|name| ValueType { name, unit }).into(),
        duration_nanos: (report.end.seconds * 1e9) as u64,
        default_sample_type: if report.verdict.first.bytes_per_second.is_some() { growth } else { peak },
        ..builder.profile
    };
    let mut file = GzEncoder::new(Vec::new(), Compression::default());
    file.write_all(&profile.encode_to_vec())?;
    file.finish()
}
