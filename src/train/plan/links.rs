//! The time of transfers on the cluster that `[sim]` describes.

use std::cell::RefCell;
use std::collections::HashMap;

use rankwise_engine::sim::{self, Topology, collective_time};

use crate::mesh::Line;
use crate::{CallKind, Config, Result};

/// A schedule is played for so many values from each rank, and for one. Its time is taken to be linear in them.
const PLAYED_VALUES: usize = 1 << 16;
/// The messages of a larger group would take too long to play. Their number is scaled from a group of this size.
const PLAYED_RANKS: usize = 512;

/// Some transfers of one rank.
#[derive(Clone, Copy, Default)]
pub(super) struct Traffic {
    pub(super) seconds: f64,
    /// Those that it sends. It receives as many.
    pub(super) bytes: f64,
}

impl std::ops::Add for Traffic {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { seconds: self.seconds + other.seconds, bytes: self.bytes + other.bytes }
    }
}

impl std::ops::Mul<f64> for Traffic {
    type Output = Self;

    fn mul(self, times: f64) -> Self {
        Self { seconds: self.seconds * times, bytes: self.bytes * times }
    }
}

pub(super) struct Links {
    ranks: usize,
    ranks_per_host: usize,
    /// The slowest between hosts, since every step waits for it.
    network: sim::Line,
    local: sim::Line,
    /// The seconds of a call, and of each of its bytes.
    played: RefCell<HashMap<(CallKind, Line), [f64; 2]>>,
}

impl Links {
    pub(super) fn new(config: &Config) -> Result<Self> {
        let Topology { ranks, ranks_per_host, hosts, links, local } =
            crate::sim::topology(config, config.cluster.world_size)?;
        let network = hosts.into_iter().chain(links.into_values()).reduce(sim::Line::through);
        let (ranks_per_host, played) = (ranks_per_host.min(ranks), RefCell::default());
        Ok(Self { ranks, ranks_per_host, network: network.unwrap_or(local), local, played })
    }

    /// So many `calls` of a group, on whole buffers of `bytes` in all, while all groups like it make theirs.
    pub(super) fn collective(
        &self,
        kind: CallKind,
        group: Line,
        calls: f64,
        bytes: f64,
    ) -> Traffic {
        if group.size == 1 {
            return Traffic::default();
        }
        let [each_call, each_byte] = *self
            .played
            .borrow_mut()
            .entry((kind, group))
            .or_insert_with(|| self.play(kind, group));
        let rounds = if kind == CallKind::AllReduce { 2.0 } else { 1.0 };
        let sent = rounds * bytes * (group.size - 1) as f64 / group.size as f64;
        Traffic { seconds: calls * each_call + bytes * each_byte, bytes: sent }
    }

    /// Whether any group of this shape has ranks on several hosts.
    pub(super) fn crosses_hosts(&self, Line { size, stride }: Line) -> bool {
        self.ranks > self.ranks_per_host && !self.ranks_per_host.is_multiple_of(size * stride)
    }

    fn play(&self, kind: CallKind, group @ Line { size, stride }: Line) -> [f64; 2] {
        let most_together = if self.crosses_hosts(group) { size - 1 } else { size };
        let (ranks, ranks_per_host) =
            (size.min(PLAYED_RANKS), (self.ranks_per_host / stride).clamp(1, most_together));
        let host = self.shared_by(self.ranks_per_host / ranks_per_host);
        let hosts = vec![host; ranks.div_ceil(ranks_per_host)];
        let topology =
            Topology { ranks, ranks_per_host, hosts, links: Default::default(), local: self.local };
        let [least, most] = [1, PLAYED_VALUES].map(|each| {
            collective_time(topology.clone(), 0, kind, each * ranks, false).as_secs_f64()
        });
        let bytes = (PLAYED_VALUES - 1) * ranks * size_of::<f32>();
        [least * size as f64 / ranks as f64, (most - least).max(0.0) / bytes as f64]
    }

    /// The slowest of the messages that all ranks of one stage send to those of another.
    pub(super) fn between_stages(
        &self,
        pipeline: Line,
        [one, other]: [usize; 2],
        bytes: f64,
    ) -> Traffic {
        let ranks = [one.min(other) * pipeline.stride, (one.max(other) + 1) * pipeline.stride - 1];
        self.message(
            ranks[0] / self.ranks_per_host != ranks[1] / self.ranks_per_host,
            pipeline,
            bytes,
        )
    }

    /// One step of all rings, which takes as long as its slowest message.
    pub(super) fn hop(&self, ring: Line, bytes: f64) -> Traffic {
        self.message(self.crosses_hosts(ring), ring, bytes)
    }

    fn message(&self, crosses_hosts: bool, Line { stride, .. }: Line, bytes: f64) -> Traffic {
        let line = if crosses_hosts {
            self.shared_by(stride.min(self.ranks_per_host))
        } else {
            self.local
        };
        let latency = (line.latency + line.jitter / 2).as_secs_f64();
        Traffic { seconds: latency + 8.0 * bytes / line.bits_per_second as f64, bytes }
    }

    fn shared_by(&self, users: usize) -> sim::Line {
        let bits_per_second = (self.network.bits_per_second / users as u64).max(1);
        sim::Line { bits_per_second, ..self.network }
    }
}
