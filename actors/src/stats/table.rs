//! Stats as a table for people.

use std::fmt;
use std::time::Duration;

use bytesize::ByteSize;
use rankwise_engine::error::Ranks;

use super::{ElasticStats, RankStats, Stats};

/// Counts are sums over the ranks. Times are means over them, to compare with a run's length.
impl fmt::Display for Stats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (total, ranks) = (self.total(), self.ranks.len().max(1));
        let mean = |sum: Duration| time(sum / ranks as u32);
        write_calls(f, &total, mean)?;

        let compute = total.compute.iter().map(|(name, compute)| {
            [name.escape_debug().to_string(), compute.spans.to_string(), mean(compute.time)]
        });
        write_table(f, ["compute", "spans", "time"], 1, compute)?;
        let transfers = total.all_transfers().map(|(name, moved)| {
            let rate = format!("{}/s", size(moved.bandwidth() as u64));
            [
                name.to_owned(),
                moved.transfers.to_string(),
                size(moved.bytes),
                mean(moved.time),
                rate,
            ]
        });
        write_table(f, ["direction", "transfers", "bytes", "time", "bandwidth"], 1, transfers)?;
        let offload = &total.offload;
        let peaks =
            offload.peak_bytes.iter().map(|(tier, &peak)| [tier.name().to_owned(), size(peak)]);
        write_table(f, ["tier", "peak"], 1, peaks)?;
        if let (hits, misses) = (offload.prefetch_hits, offload.prefetch_misses)
            && (hits, misses) != (0, 0)
        {
            writeln!(
                f,
                "prefetch: {hits} hits, {misses} misses, stalled for {}",
                mean(offload.stall_time)
            )?;
        }
        if let elastic @ ElasticStats { losses, leaves, joins, lost_time } = total.elastic
            && elastic != ElasticStats::default()
        {
            let lost_time = time(lost_time);
            writeln!(
                f,
                "ranks: {losses} lost, {leaves} left, {joins} joined, which cost {lost_time}"
            )?;
        }

        let counted = Vec::from_iter(self.ranks.keys().copied());
        write!(f, "counts are sums and times are means over {}", Ranks(&counted))?;
        if let Some((rank, waited)) =
            self.straggler().and_then(|rank| total.waited_for.get_key_value(&rank))
        {
            write!(f, "\nthe others wait most for rank {rank}: {} in all", time(*waited))?;
        }
        if !self.missing.is_empty() {
            write!(f, "\nno answer from {}", Ranks(&Vec::from_iter(self.missing.iter().copied())))?;
        }
        Ok(())
    }
}

fn write_calls(
    f: &mut fmt::Formatter<'_>,
    total: &RankStats,
    mean: impl Fn(Duration) -> String,
) -> fmt::Result {
    let heads = [
        "group", "kind", "calls", "failed", "bytes", "sent", "queued", "waiting", "p50", "p99",
        "max",
    ];
    let rows = total.rows().map(|(group, kind, calls)| {
        [
            group.escape_debug().to_string(),
            kind.to_string(),
            calls.calls.to_string(),
            calls.failures.to_string(),
            size(calls.bytes),
            size(calls.sent_bytes),
            mean(calls.queue_time),
            mean(calls.wait_time),
            time(calls.latency.percentile(50.0)),
            time(calls.latency.percentile(99.0)),
            time(calls.latency.max()),
        ]
    });
    write_table(f, heads, 2, rows)
}

/// The first `texts` columns are aligned left. A table with no rows is left out.
fn write_table<const N: usize>(
    f: &mut fmt::Formatter<'_>,
    heads: [&str; N],
    texts: usize,
    rows: impl Iterator<Item = [String; N]>,
) -> fmt::Result {
    let rows: Vec<_> = [heads.map(str::to_owned)].into_iter().chain(rows).collect();
    if rows.len() == 1 {
        return Ok(());
    }
    let widths: [_; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0)
    });
    for row in &rows {
        for (column, (cell, width)) in row.iter().zip(widths).enumerate() {
            let (gap, fill) =
                (if column == 0 { "" } else { "  " }, " ".repeat(width - cell.chars().count()));
            match column < texts {
                true => write!(f, "{gap}{cell}{fill}"),
                false => write!(f, "{gap}{fill}{cell}"),
            }?;
        }
        writeln!(f)?;
    }
    Ok(())
}

fn time(time: Duration) -> String {
    if time.is_zero() { "0".to_owned() } else { format!("{time:.1?}") }
}

fn size(bytes: u64) -> String {
    ByteSize(bytes).to_string()
}
