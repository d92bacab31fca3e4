//! Stats in Prometheus's text format.

use std::fmt::{self, Display, Write};
use std::time::Duration;

use super::{CallStats, ElasticStats, RankStats, Stats};

/// The latency buckets end at 4 to these powers of nanoseconds: from 1 µs to 275 s.
const BUCKET_POWERS: std::ops::RangeInclusive<u32> = 5..=19;

type CallCounter = (&'static str, &'static str, fn(&CallStats) -> f64);

const CALL_COUNTERS: [CallCounter; 7] = [
    ("calls_total", "Calls that succeeded.", |c| c.calls as f64),
    ("call_failures_total", "Calls that failed or were refused.", |c| c.failures as f64),
    ("call_bytes_total", "Bytes of the successful calls' buffers.", |c| c.bytes as f64),
    ("sent_bytes_total", "Payload that the transport sent.", |c| c.sent_bytes as f64),
    ("received_bytes_total", "Payload that it received.", |c| c.received_bytes as f64),
    ("queue_seconds_total", "Time that calls waited for their turn.", |c| {
        c.queue_time.as_secs_f64()
    }),
    ("wait_seconds_total", "Time that calls waited for other ranks.", |c| {
        c.wait_time.as_secs_f64()
    }),
];

impl Stats {
    /// The HTTP `Content-Type` with which to serve the text of [`to_prometheus`](Self::to_prometheus).
    pub const PROMETHEUS_CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

    /// Formats the snapshot in Prometheus's text format, for a `/metrics` endpoint. Every metric has the label `rank`.
    pub fn to_prometheus(&self) -> String {
        let mut page = Page { stats: self, text: String::new() };
        page.calls();
        page.spans();
        page.ranks();
        page.text
    }
}

struct Page<'a> {
    stats: &'a Stats,
    text: String,
}

impl Page<'_> {
    fn calls(&mut self) {
        let labels = |group: &str, kind| format!(",group={},kind=\"{kind}\"", Quoted(group));
        for (name, help, value) in CALL_COUNTERS {
            self.family(name, help, |rank| {
                rank.rows()
                    .map(|(group, kind, calls)| (labels(group, kind), value(calls)))
                    .collect()
            });
        }
        self.head("call_seconds", "histogram", "Time from making a call to its success.");
        for (&rank, stats) in &self.stats.ranks {
            for (group, kind, CallStats { latency, .. }) in stats.rows() {
                let (labels, count) = (labels(group, kind), latency.count());
                for bound in BUCKET_POWERS.map(|power| 4_u64.pow(power)) {
                    let labels = format!("{labels},le=\"{}\"", bound as f64 / 1e9);
                    self.sample("call_seconds_bucket", rank, &labels, latency.count_up_to(bound));
                }
                self.sample("call_seconds_bucket", rank, &format!("{labels},le=\"+Inf\""), count);
                self.sample("call_seconds_sum", rank, &labels, latency.total().as_secs_f64());
                self.sample("call_seconds_count", rank, &labels, count);
            }
        }
    }

    fn spans(&mut self) {
        let counters = [
            ("transfers_total", "Transfers between host and device, or host and disk."),
            ("transfer_bytes_total", "Bytes of those transfers."),
            ("transfer_seconds_total", "Time of those transfers."),
        ];
        for (index, (name, help)) in counters.into_iter().enumerate() {
            self.family(name, help, |rank| {
                Vec::from_iter(rank.all_transfers().map(|(direction, t)| {
                    let values = [t.transfers as f64, t.bytes as f64, t.time.as_secs_f64()];
                    (format!(",direction=\"{direction}\""), values[index])
                }))
            });
        }
        self.family(
            "prefetches_total",
            "Fetches of weights, by whether they began ahead.",
            |rank| {
                let counts =
                    [("hit", rank.offload.prefetch_hits), ("miss", rank.offload.prefetch_misses)];
                counts
                    .map(|(outcome, count)| (format!(",outcome=\"{outcome}\""), count as f64))
                    .into()
            },
        );
        self.family(
            "stall_seconds_total",
            "Time spent waiting for offloaded or sharded state.",
            |rank| vec![(String::new(), rank.offload.stall_time.as_secs_f64())],
        );
        self.family("peak_bytes", "The most that an offload actor has held.", |rank| {
            let peaks = rank.offload.peak_bytes.iter();
            Vec::from_iter(
                peaks.map(|(tier, &peak)| (format!(",tier=\"{}\"", tier.name()), peak as f64)),
            )
        });
        self.family("compute_seconds_total", "Time in spans of compute.", |rank| {
            Vec::from_iter(rank.compute.iter().map(|(name, compute)| {
                (format!(",span={}", Quoted(name)), compute.time.as_secs_f64())
            }))
        });
    }

    fn ranks(&mut self) {
        self.family("waited_for_seconds_total", "Time that the rank waited for a peer.", |rank| {
            let sample =
                |(peer, time): (_, &Duration)| (format!(",peer=\"{peer}\""), time.as_secs_f64());
            rank.waited_for.iter().map(sample).collect()
        });
        self.family(
            "rank_changes_total",
            "Ranks that an elastic run has lost or gained.",
            |rank| {
                let ElasticStats { losses, leaves, joins, .. } = rank.elastic;
                let counts = [("loss", losses), ("leave", leaves), ("join", joins)];
                counts.map(|(kind, count)| (format!(",change=\"{kind}\""), count as f64)).into()
            },
        );
        self.family("lost_seconds_total", "Time that those changes cost.", |rank| {
            vec![(String::new(), rank.elastic.lost_time.as_secs_f64())]
        });
        let plain = |count: usize| vec![(String::new(), count as f64)];
        self.family("open_groups", "Groups that are open.", |rank| plain(rank.open_groups));
        self.family("open_calls", "Calls that are queued or running.", |rank| {
            plain(rank.open_calls)
        });
        self.family("rank_up", "Whether the rank answered.", |_| plain(1));
        for &rank in &self.stats.missing {
            self.sample("rank_up", rank, "", 0);
        }
    }

    /// `samples` gives one rank's further labels and values.
    fn family(
        &mut self,
        name: &str,
        help: &str,
        samples: impl Fn(&RankStats) -> Vec<(String, f64)>,
    ) {
        self.head(name, if name.ends_with("_total") { "counter" } else { "gauge" }, help);
        for (&rank, stats) in &self.stats.ranks {
            for (labels, value) in samples(stats) {
                self.sample(name, rank, &labels, value);
            }
        }
    }

    fn head(&mut self, name: &str, kind: &str, help: &str) {
        self.text += &format!("# HELP rankwise_{name} {help}\n# TYPE rankwise_{name} {kind}\n");
    }

    fn sample(&mut self, name: &str, rank: usize, labels: &str, value: impl Display) {
        self.text += &format!("rankwise_{name}{{rank=\"{rank}\"{labels}}} {value}\n");
    }
}

/// A label's value. The format has only these three escapes.
struct Quoted<'a>(&'a str);

impl Display for Quoted<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_char('"')?;
        self.0.chars().try_for_each(|character| match character {
            '\\' | '"' => write!(f, "\\{character}"),
            '\n' => f.write_str("\\n"),
            other => f.write_char(other),
        })?;
        f.write_char('"')
    }
}
