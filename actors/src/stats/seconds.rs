//! Writes times as seconds, which is what readers of JSON expect.

use std::time::Duration;

use serde::{Deserialize, Deserializer, Serializer, de};

pub(super) fn serialize<S: Serializer>(time: &Duration, to: S) -> Result<S::Ok, S::Error> {
    to.serialize_f64(time.as_secs_f64())
}

pub(super) fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Duration, D::Error> {
    from_seconds(f64::deserialize(from)?)
}

fn from_seconds<E: de::Error>(seconds: f64) -> Result<Duration, E> {
    Duration::try_from_secs_f64(seconds).map_err(E::custom)
}

pub(super) mod by_rank {
    use std::collections::BTreeMap;

    use super::{Deserialize, Deserializer, Duration, Serializer, from_seconds};

    type Times = BTreeMap<usize, Duration>;

    pub(crate) fn serialize<S: Serializer>(times: &Times, to: S) -> Result<S::Ok, S::Error> {
        to.collect_map(times.iter().map(|(rank, time)| (rank, time.as_secs_f64())))
    }

    pub(crate) fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Times, D::Error> {
        let times = BTreeMap::<usize, f64>::deserialize(from)?.into_iter();
        times.map(|(rank, seconds)| Ok((rank, from_seconds(seconds)?))).collect()
    }
}
