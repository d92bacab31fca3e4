//! TensorBoard's event files: `Event` messages, each framed as a TFRecord.

use prost::Message;

#[derive(Message)]
struct Event {
    #[prost(double, tag = "1")]
    wall_time: f64,
    #[prost(uint64, tag = "2")]
    step: u64,
    #[prost(string, tag = "3")]
    file_version: String,
    #[prost(message, optional, tag = "5")]
    summary: Option<Summary>,
    #[prost(message, optional, tag = "7")]
    session_log: Option<SessionLog>,
}

#[derive(Message)]
struct Summary {
    #[prost(message, repeated, tag = "1")]
    value: Vec<Scalar>,
}

#[derive(Message)]
struct Scalar {
    #[prost(string, tag = "1")]
    tag: String,
    /// It is one of a `oneof` there, so a zero must be written too.
    #[prost(float, optional, tag = "2")]
    simple_value: Option<f32>,
}

#[derive(Message)]
struct SessionLog {
    #[prost(int32, tag = "1")]
    status: i32,
}

const SESSION_START: i32 = 1;

fn framed(event: &Event) -> Vec<u8> {
    let sum = |bytes: &[u8]| {
        crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
    };
    let data = event.encode_to_vec();
    let len = (data.len() as u64).to_le_bytes();
    [&len[..], &sum(&len), &data, &sum(&data)].concat()
}

/// What a file begins with. It has a running TensorBoard forget the steps of the file that it replaces.
pub(super) fn header(wall_time: f64) -> Vec<u8> {
    let version = Event { wall_time, file_version: "brain.Event:2".to_owned(), ..Event::default() };
    let start = Event {
        wall_time,
        session_log: Some(SessionLog { status: SESSION_START }),
        ..Event::default()
    };
    [framed(&version), framed(&start)].concat()
}

pub(super) fn scalars<'a>(
    wall_time: f64,
    step: u64,
    all: impl Iterator<Item = (&'a str, f64)>,
) -> Vec<u8> {
    let scalar = |(tag, value): (&str, f64)| Scalar {
        tag: tag.to_owned(),
        simple_value: Some(value as f32),
    };
    let summary = Some(Summary { value: all.map(scalar).collect() });
    framed(&Event { wall_time, step, summary, ..Event::default() })
}
