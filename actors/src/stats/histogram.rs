//! A distribution of times that takes little memory and can be merged.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// A bucket's bound keeps this many leading bits, so it is at most 1/16 above what it holds.
const KEPT_BITS: u32 = 5;
const PER_DOUBLING: usize = 1 << (KEPT_BITS - 1);

/// A histogram of durations, such as the latencies of calls.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Histogram {
    buckets: Buckets,
    #[serde(with = "super::seconds")]
    total: Duration,
    #[serde(with = "super::seconds")]
    max: Duration,
}

/// The counts up to the highest bucket in use. They are stored by upper bound, in nanoseconds.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "BTreeMap<u64, u64>", into = "BTreeMap<u64, u64>")]
struct Buckets(Vec<u64>);

impl Buckets {
    #[inline]
    fn add(&mut self, nanos: u64, count: u64) {
        let index = nanos.checked_sub(1).map_or(0, |below| {
            let shift = (u64::BITS - below.leading_zeros()).saturating_sub(KEPT_BITS);
            shift as usize * PER_DOUBLING + (below >> shift) as usize + 1
        });
        if index >= self.0.len() {
            self.0.resize(index + 1, 0);
        }
        self.0[index] = self.0[index].saturating_add(count);
    }

    /// The bounds and counts of those in use. Every power of two is a bound.
    fn iter(&self) -> impl Iterator<Item = (u64, u64)> {
        let bound = |index: usize| {
            let shift = (index.saturating_sub(1) / PER_DOUBLING).saturating_sub(1);
            ((index - shift * PER_DOUBLING) as u64).saturating_mul(1 << shift)
        };
        let used = self.0.iter().enumerate().filter(|&(_, &count)| count > 0);
        used.map(move |(index, &count)| (bound(index), count))
    }
}

impl From<BTreeMap<u64, u64>> for Buckets {
    fn from(by_bound: BTreeMap<u64, u64>) -> Self {
        let mut buckets = Self::default();
        let used = by_bound.into_iter().filter(|&(_, count)| count > 0);
        used.for_each(|(bound, count)| buckets.add(bound, count));
        buckets
    }
}

impl From<Buckets> for BTreeMap<u64, u64> {
    fn from(buckets: Buckets) -> Self {
        buckets.iter().collect()
    }
}

impl Histogram {
    /// Returns the number of recorded durations.
    pub fn count(&self) -> u64 {
        self.count_up_to(u64::MAX)
    }

    /// Returns the sum of the recorded durations.
    pub fn total(&self) -> Duration {
        self.total
    }

    /// Returns the longest recorded duration, or zero if there is none.
    pub fn max(&self) -> Duration {
        self.max
    }

    /// Returns the duration that `percent` of the recorded ones do not exceed, where `percent` is from 0 to 100. The
    /// result is up to 1/16 too high, and is zero if the histogram is empty.
    pub fn percentile(&self, percent: f64) -> Duration {
        let mut left = (percent * self.count() as f64 / 100.0).ceil() as u64;
        let bucket = self.buckets.iter().find(|&(_, count)| {
            left = left.saturating_sub(count);
            left == 0
        });
        bucket.map_or(self.max, |(bound, _)| Duration::from_nanos(bound).min(self.max))
    }

    pub(super) fn count_up_to(&self, nanos: u64) -> u64 {
        self.buckets
            .iter()
            .take_while(|&(bound, _)| bound <= nanos)
            .map(|(_, count)| count)
            .fold(0, u64::saturating_add)
    }

    #[inline]
    pub(super) fn record(&mut self, time: Duration) {
        self.buckets.add(u64::try_from(time.as_nanos()).unwrap_or(u64::MAX), 1);
        self.total = self.total.saturating_add(time);
        self.max = self.max.max(time);
    }

    pub(super) fn add(&mut self, other: &Self) {
        other.buckets.iter().for_each(|(bound, count)| self.buckets.add(bound, count));
        self.total = self.total.saturating_add(other.total);
        self.max = self.max.max(other.max);
    }
}

#[cfg(test)]
mod tests {
    use rankwise_engine::sim::Random;

    use super::*;

    #[test]
    fn merged_percentiles_are_within_a_sixteenth_of_the_sorted_times() {
        let mut random = Random::new(1, 0);
        let mut times: Vec<_> = (0..2000).map(|_| random.of_any_scale(1, 1 << 44)).collect();
        let [mut all, mut other] = [Histogram::default(), Histogram::default()];
        times[..500].iter().for_each(|&time| all.record(Duration::from_nanos(time)));
        times[500..].iter().for_each(|&time| other.record(Duration::from_nanos(time)));
        all.add(&other);
        times.sort_unstable();
        for percent in 1..=100 {
            let exact = times[percent * 20 - 1];
            let given = all.percentile(percent as f64).as_nanos() as u64;
            assert!((exact..=exact + exact / 16).contains(&given), "{percent}: {given}, {exact}");
        }
        let below = times.iter().filter(|&&time| time <= 1 << 20).count();
        assert_eq!((all.count(), all.count_up_to(1 << 20)), (2000, below as u64));
        assert_eq!(Histogram::default().percentile(50.0), Duration::ZERO);
    }

    #[test]
    fn buckets_are_stored_by_their_bounds() {
        let mut times = Histogram::default();
        for nanos in [0, 1, 32, 33, 34, 64, 65, 1000, u64::MAX] {
            times.record(Duration::from_nanos(nanos));
        }
        let stored = serde_json::to_string(&times.buckets).unwrap();
        let bounds =
            r#"{"0":1,"1":1,"32":1,"34":2,"64":1,"68":1,"1024":1,"18446744073709551615":1}"#;
        assert_eq!(stored, bounds);
        assert_eq!(serde_json::from_str::<Buckets>(bounds).unwrap(), times.buckets);
    }
}
