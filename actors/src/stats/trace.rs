//! All ranks' compute, calls and transfers on one timeline.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, BufWriter, Write};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{CallRecord, CallState};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Track {
    Compute,
    Group(String),
    Transfers,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Event {
    pub(super) track: Track,
    pub(super) name: String,
    /// In nanoseconds. Once shifted to another rank's clock, it may be before that one's start.
    pub(super) start: i64,
    pub(super) length: i64,
    pub(super) bytes: Option<usize>,
    /// A call's record, and how long it was queued.
    pub(super) call: Option<Box<(CallRecord, Duration)>>,
}

pub(super) fn nanos(time: Duration) -> i64 {
    time.as_nanos().try_into().unwrap_or(i64::MAX)
}

impl Event {
    pub(super) fn new(track: Track, name: String, start: Duration, length: Duration) -> Self {
        Self { track, name, start: nanos(start), length: nanos(length), bytes: None, call: None }
    }

    pub(super) fn of_call(mut call: CallRecord, started: Duration, queued: Duration) -> Self {
        let (track, length) =
            (Track::Group(std::mem::take(&mut call.group)), call.latency.saturating_sub(queued));
        let event = Self::new(track, call.kind.to_string(), started, length);
        Self { bytes: Some(call.bytes), call: Some(Box::new((call, queued))), ..event }
    }

    fn arguments(&self) -> Value {
        let mut arguments = json!({"bytes": self.bytes});
        if let Some((call, queued)) = self.call.as_deref() {
            let state = (call.state != CallState::Done).then_some(call.state);
            arguments = json!({
                "bytes": self.bytes, "number": call.number, "name": call.name, "peer": call.peer,
                "tag": call.tag, "queue_us": nanos(*queued) as f64 / 1e3, "state": state,
                "error": call.error,
            });
        }
        arguments.as_object_mut().into_iter().for_each(|all| all.retain(|_, v| !v.is_null()));
        arguments
    }
}

/// A timeline of each rank's last `stats.trace_events` calls and as many spans, aligned to one clock. It comes from
/// `Session::trace`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Trace {
    pub(super) ranks: BTreeMap<usize, Vec<Event>>,
    pub(super) missing: BTreeSet<usize>,
}

impl Trace {
    /// Returns the ranks that were asked for their events and did not answer.
    pub fn missing(&self) -> &BTreeSet<usize> {
        &self.missing
    }

    /// Writes the timeline as JSON that Perfetto and `chrome://tracing` open, like the PyTorch profiler's
    /// `export_chrome_trace`. Each rank is shown as a process, and time starts at the first event. It fails only if
    /// writing does.
    #[doc(alias = "export_chrome_trace")]
    pub fn write_chrome(&self, to: impl Write) -> io::Result<()> {
        let mut to = BufWriter::new(to);
        to.write_all(br#"{"traceEvents":["#)?;
        let mut separator = "";
        let mut emit =
            |event: Value| write!(to, "{}\n{event}", std::mem::replace(&mut separator, ","));
        let first = self.ranks.values().flatten().map(|event| event.start).min().unwrap_or(0);
        for (&rank, events) in &self.ranks {
            let about = |what: &str, row: usize, args: Value| json!({"ph": "M", "name": what, "pid": rank, "tid": row, "args": args});
            emit(about("process_name", 0, json!({"name": format!("rank {rank}")})))?;
            emit(about("process_sort_index", 0, json!({"sort_index": rank})))?;
            for (row, events) in (1..).zip(rows(events)) {
                let (category, name) = match &events[0].track {
                    Track::Compute => ("compute", "compute"),
                    Track::Group(label) => ("call", label.as_str()),
                    Track::Transfers => ("transfer", "transfers"),
                };
                emit(about("thread_name", row, json!({"name": name})))?;
                for event in events {
                    let [start, length] =
                        [event.start.saturating_sub(first), event.length].map(|n| n as f64 / 1e3);
                    emit(json!({
                        "ph": "X", "cat": category, "name": event.name, "pid": rank, "tid": row,
                        "ts": start, "dur": length, "args": event.arguments(),
                    }))?;
                }
            }
        }
        to.write_all(b"\n]}\n")?;
        to.flush()
    }
}

/// Viewers drop events of one row that overlap without nesting, so a track may need several.
fn rows(events: &[Event]) -> Vec<Vec<&Event>> {
    let mut sorted: Vec<_> = events.iter().collect();
    sorted.sort_by_key(|event| (&event.track, event.start, Reverse(event.length)));
    let mut all = Vec::new();
    for track in sorted.chunk_by(|one, other| one.track == other.track) {
        // Each with the ends of its events that are open.
        let mut rows: Vec<(Vec<&Event>, Vec<i64>)> = Vec::new();
        for &event in track {
            let end = event.start.saturating_add(event.length);
            let row = rows.iter_mut().position(|(_, ends)| {
                while ends.pop_if(|open| *open <= event.start).is_some() {}
                ends.last().is_none_or(|&open| end <= open)
            });
            let row = row.unwrap_or(rows.len());
            rows.resize_with(rows.len().max(row + 1), Default::default);
            rows[row].0.push(event);
            rows[row].1.push(end);
        }
        all.extend(rows.into_iter().map(|(events, _)| events));
    }
    all
}
