//! A distribution of times that takes little memory and can be merged.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// A bucket's bound keeps this many leading bits, so it is at most 1/16 above what it holds.
const KEPT_BITS: u32 = 5;

/// A distribution of times.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Histogram {
    /// By upper bound, in nanoseconds. Every power of two is a bound.
    buckets: BTreeMap<u64, u64>,
    #[serde(with = "super::seconds")]
    total: Duration,
    #[serde(with = "super::seconds")]
    max: Duration,
}

impl Histogram {
    /// How many times it holds.
    pub fn count(&self) -> u64 {
        self.count_up_to(u64::MAX)
    }

    /// Their sum.
    pub fn total(&self) -> Duration {
        self.total
    }

    /// The longest.
    pub fn max(&self) -> Duration {
        self.max
    }

    /// The time that `percent` of them do not exceed, rounded up by at most 1/16. It is zero if
    /// there are none.
    pub fn percentile(&self, percent: f64) -> Duration {
        let mut left = (percent * self.count() as f64 / 100.0).ceil() as u64;
        let bucket = self.buckets.iter().find(|&(_, &count)| {
            left = left.saturating_sub(count);
            left == 0
        });
        bucket.map_or(self.max, |(&bound, _)| Duration::from_nanos(bound).min(self.max))
    }

    pub(super) fn count_up_to(&self, nanos: u64) -> u64 {
        self.buckets.range(..=nanos).map(|(_, &count)| count).fold(0, u64::saturating_add)
    }

    pub(super) fn record(&mut self, time: Duration) {
        let nanos = u64::try_from(time.as_nanos()).unwrap_or(u64::MAX);
        let dropped = u64::MAX.checked_shr(nanos.leading_zeros() + KEPT_BITS).unwrap_or(0);
        *self.buckets.entry(nanos.saturating_add(dropped) & !dropped).or_default() += 1;
        self.total = self.total.saturating_add(time);
        self.max = self.max.max(time);
    }

    pub(super) fn add(&mut self, other: &Self) {
        for (&bound, &count) in &other.buckets {
            let own = self.buckets.entry(bound).or_default();
            *own = own.saturating_add(count);
        }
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
}
