//! The time of one step: each pass from its kernels and transfers, and the step from playing the pipeline's schedule.

use super::Rates;
use super::links::{Links, Traffic};
use crate::CallKind::{AllGather, AllReduce, AllToAll, ReduceScatter};
use crate::mesh::{Line, Sizes};
use crate::offload::Tier;
use crate::ops::Heads;
use crate::ops::context_parallel::takes_ring;
use crate::pipeline::schedule::{Action, Schedule};
use crate::sync::Variable;
use crate::train::Result;
use crate::train::models::activations::Pass;
use crate::train::models::architecture::{Architecture, EMBEDDING, HEAD};
use crate::train::models::stages::Stages;
use crate::train::simulated::bytes_of_a_score;
use crate::{Axis, Config, DType};

/// A host reads or writes each byte that it sends so many times, with the one that it receives.
const COPIES_OF_A_BYTE: f64 = 6.0;
const WIDE: f64 = size_of::<f32>() as f64;

/// The sizes of a stage's parameters on one rank.
#[derive(Clone, Copy, Default)]
pub(super) struct Weights {
    variables: f64,
    all: f64,
    trained: f64,
    /// Those of the embedding and the output layer that are trained.
    trained_tables: f64,
    trained_embedding: f64,
}

impl Weights {
    pub(super) fn of(variables: &[Variable]) -> Self {
        let sum = |counts: &dyn Fn(&Variable) -> bool| {
            variables.iter().filter(|it| counts(it)).map(|it| it.size() as f64).sum()
        };
        Self {
            variables: variables.len() as f64,
            all: sum(&|_| true),
            trained: sum(&|it| !it.is_frozen),
            trained_tables: sum(&|it| !it.is_frozen && [EMBEDDING, HEAD].contains(&&*it.name)),
            trained_embedding: sum(&|it| !it.is_frozen && it.name == EMBEDDING),
        }
    }
}

/// A layout, with all that its time depends on.
pub(super) struct Step<'a> {
    pub(super) config: &'a Config,
    pub(super) model: &'a Architecture,
    pub(super) sizes: Sizes,
    pub(super) stages: &'a Stages,
    /// Those of the tensor-parallel rank that has the most.
    pub(super) heads: Heads,
    /// Each stage's, on that rank.
    pub(super) weights: &'a [Weights],
    pub(super) pass: Pass,
    pub(super) row_len: usize,
    pub(super) has_gpu: bool,
    pub(super) rates: Rates,
    pub(super) links: &'a Links,
}

impl Step<'_> {
    pub(super) fn seconds(&self) -> Result<f64> {
        let passes =
            (0..self.weights.len()).map(|it| self.passes(it)).collect::<Result<Vec<_>>>()?;
        let ranks = self.sizes.along(Axis::Pipeline);
        let activations = self.tokens_between_layers() * (self.model.hidden as f64) * self.narrow();
        let transfer =
            |ends: [usize; 2]| self.links.between_stages(ranks, ends, activations).seconds;
        let duration = |action| match action {
            Action::Forward(work) => passes[work.stage][0],
            Action::Backward(work) => passes[work.stage][1],
        };
        let own = |rank: usize| self.stages.of_rank(rank);
        let tails = Vec::from_iter(
            (0..ranks.size)
                .map(|rank| self.tail(rank, own(rank).map(|stage| passes[stage][1]).sum())),
        );
        let play = |micro_batches| {
            let schedule = Schedule::new(&self.config.pipeline_parallel, micro_batches);
            let timeline = schedule.play(duration, transfer)?;
            Ok::<_, crate::Error>(longest(
                (0..ranks.size).map(|rank| timeline.end_of(rank) + tails[rank]),
            ))
        };
        let played = self.pass.played(self.config);
        let mut seconds = play(played)?;
        if let rounds @ 1.. = (self.pass.count - played) / ranks.size {
            seconds += (play(played + ranks.size)? - seconds) * rounds as f64;
        }
        let updates = (0..ranks.size).map(|rank| own(rank).map(|stage| self.update(stage)).sum());
        Ok(seconds + self.sum_of_tied_gradients() + longest(updates))
    }

    /// How long a rank's reductions go on after its last backward passes, which take `backward`.
    fn tail(&self, rank: usize, backward: f64) -> f64 {
        let own = || self.stages.of_rank(rank);
        let all = own().fold(Traffic::default(), |sum, stage| sum + self.reduction(stage));
        // The embedding's gradient and the last pack are complete only when the pass has ended.
        let pack = self.config.collective.bytes_per_pack as f64 / WIDE;
        let pack = if self.config.zero.stage == 0 { pack } else { 0.0 };
        let last = pack + if rank == 0 { self.weights[0].trained_embedding } else { 0.0 };
        let late = (last / own().map(|stage| self.weights[stage].trained).sum::<f64>()).min(1.0);
        match self.reduces_each_pass() {
            true => all.seconds * late,
            false => {
                self.beside(backward, all * (1.0 - late)) - backward + self.beside(0.0, all * late)
            }
        }
    }

    /// The bytes of an activation or a working weight.
    fn narrow(&self) -> f64 {
        self.config.train.precision.size() as f64
    }

    fn tokens_between_layers(&self) -> f64 {
        let ranks =
            if self.config.tensor_parallel.sequence_parallel { self.sizes.tensor } else { 1 };
        self.pass.tokens.div_ceil(ranks) as f64
    }

    fn reduces_each_pass(&self) -> bool {
        self.config.zero.stage >= 2 || self.config.train.reproducible
    }

    fn moving(&self, bytes: f64) -> f64 {
        self.rates.memory_bytes_per_s.map_or(0.0, |rate| bytes / rate)
    }

    /// The time of kernels that take `compute`, with `traffic` beside them. A host makes the copies itself.
    fn beside(&self, compute: f64, traffic: Traffic) -> f64 {
        let copies = if self.has_gpu { 0.0 } else { self.moving(COPIES_OF_A_BYTE * traffic.bytes) };
        (compute + copies).max(traffic.seconds)
    }

    /// One product of all tokens with so many weights, each of which moves `bytes`.
    fn product(&self, weights: f64, bytes: f64) -> f64 {
        2.0 * self.pass.tokens as f64 * weights / self.rates.flops + self.moving(weights * bytes)
    }

    /// A stage's forward and backward pass.
    fn passes(&self, stage: usize) -> Result<[f64; 2]> {
        let (Self { model, sizes, links, .. }, settings) = (self, &self.config.tensor_parallel);
        let (weights, layers) = (self.weights[stage], self.stages.layers[stage].clone());
        let (tokens, between, hidden) =
            (self.pass.tokens as f64, self.tokens_between_layers(), model.hidden as f64);
        let table = model.vocabulary.div_ceil(sizes.tensor) as f64 * hidden;
        let (is_first, is_last) = (stage == 0, stage == self.stages.last());
        let tables = usize::from(is_first) + usize::from(is_last)
            - usize::from(is_first && is_last && model.is_tied);

        let products = self.product(weights.all - tables as f64 * table, self.narrow());
        let of_weights = self.product(weights.trained - weights.trained_tables, 2.0 * WIDE);
        // Two norms and two sums on whole rows, and the heads and the gate of this rank.
        let own = (model.layer_weights() / model.hidden) as f64 / sizes.tensor as f64;
        let others = self
            .moving(layers.len() as f64 * (10.0 * between * hidden + tokens * own) * self.narrow());
        let [gather, scatter, sum] = [AllGather, ReduceScatter, AllReduce].map(|kind| {
            let calls = 2.0 * layers.len() as f64;
            links.collective(
                kind,
                sizes.along(Axis::Tensor),
                calls,
                calls * tokens * hidden * self.narrow(),
            )
        });
        let (sums, before) = if settings.sequence_parallel {
            (gather + scatter, gather)
        } else {
            (sum, Traffic::default())
        };
        // A collective runs beside the products of its own layer that do not wait for it.
        let partly = |compute: f64, share: f64, traffic| {
            let share = if settings.async_communication { share } else { 0.0 };
            compute * (1.0 - share) + self.beside(compute * share, traffic)
        };
        let mut forward = others + partly(products, if self.has_gpu { 0.25 } else { 0.0 }, sums);
        let mut backward = 2.0 * others
            + self.beside(0.0, before)
            + partly(products + of_weights, 1.0 / 3.0, sums);
        for alike in
            model.windows[layers.clone()].chunk_by(PartialEq::eq).scan(layers.start, |first, it| {
                *first += it.len();
                Some(*first - it.len()..*first)
            })
        {
            let [there, back] = self.attention(alike.start)?.map(|it| it * alike.len() as f64);
            (forward, backward) = (forward + there, backward + back);
        }
        if settings.memory_optimization_level >= 2 {
            backward += forward;
        }
        if settings.memory_optimization_level == 3 {
            let tier = self.config.offload.activations_tier(self.has_gpu);
            let inputs =
                self.offloading(tier, layers.len() as f64 * between * hidden * self.narrow());
            [forward, backward] = [forward, backward].map(|pass| self.beside(pass, inputs));
        }
        let of_one_sum = sums * (0.5 / layers.len().max(1) as f64);
        if is_first {
            forward += self.beside(0.0, of_one_sum);
        }
        if is_last {
            // The output layer runs backward within the forward pass.
            let of_table =
                if weights.trained_tables > 0.0 { self.product(table, 2.0 * WIDE) } else { 0.0 };
            forward += 2.0 * self.product(table, self.narrow()) + self.beside(of_table, of_one_sum);
            forward += self.moving(5.0 * WIDE * tokens * table / hidden);
        }
        let gathers = self.gathers(stage);
        let reduction =
            if self.reduces_each_pass() { self.reduction(stage) } else { Traffic::default() };
        if self.reduces_each_pass() {
            backward +=
                self.moving(weights.trained * WIDE * (1.0 + 3.0 / self.shards().size as f64));
        }
        if self.config.zero.stage == 3 && self.shards().size > 1 && !self.has_gpu {
            // A host clears the memory for each gather, and copies its own shard twice.
            let copies = self.moving(
                weights.all * self.working_bytes() * (1.0 + 4.0 / self.shards().size as f64),
            );
            (forward, backward) = (forward + copies, backward + copies);
        }
        let again = if settings.memory_optimization_level >= 2 { 2.0 } else { 1.0 };
        Ok([self.beside(forward, gathers), self.beside(backward, gathers * again + reduction)])
    }

    /// One layer's, forward and backward.
    fn attention(&self, layer: usize) -> Result<[f64; 2]> {
        let (Self { config, model, links, .. }, ranks) = (self, self.sizes.along(Axis::Context));
        let (heads, size) = (self.heads, ranks.size as f64);
        let time = |queries: f64| {
            let scores = self.pass.tokens as f64 * model.keys_seen(layer, self.row_len) * queries;
            [2, 5].map(|products| {
                let moved = if self.has_gpu {
                    bytes_of_a_score(config.train.precision, products)
                } else {
                    0
                };
                let operations = (2 * products * heads.width) as f64;
                scores * (operations / self.rates.attention_flops + self.moving(moved as f64))
            })
        };
        let bytes = |count: usize| (self.pass.tokens * count * heads.width) as f64 * self.narrow();
        if ranks.size == 1 {
            return Ok(time(heads.queries as f64));
        }
        if !takes_ring(&config.context_parallel, heads, config.train.precision)? {
            let own = heads.largest_share(ranks.size)?.1;
            let moved = size * bytes(2 * own.queries + 2 * own.key_values);
            let exchange = self.beside(0.0, links.collective(AllToAll, ranks, 2.0, moved))
                + self.moving(4.0 * moved);
            return Ok(time(own.queries as f64 * size).map(|it| it + exchange));
        }
        // Each block's result is merged in `f32`.
        let merging = self.moving(4.0 * bytes(heads.queries) / self.narrow() * WIDE);
        let [forward, backward] = time(heads.queries as f64 / size).map(|it| it + merging);
        let keys = links.hop(ranks, bytes(2 * heads.key_values));
        let gradients = links.hop(ranks, bytes(2 * heads.key_values) / self.narrow() * WIDE);
        Ok([
            forward + (size - 1.0) * self.beside(forward, keys),
            backward
                + self.beside(backward, gradients)
                + (size - 2.0) * self.beside(backward, keys + gradients),
        ])
    }

    /// The ranks that divide one copy of the state.
    fn shards(&self) -> Line {
        let peers = self.sizes.data_and_context();
        Line { size: self.config.zero.shards(peers.size).unwrap_or(1), ..peers }
    }

    /// The calls for so many values of a stage. On a GPU, variables share them.
    fn calls(&self, stage: usize, values: f64) -> f64 {
        let packs = (values * WIDE / self.config.collective.bytes_per_pack.max(1) as f64).ceil();
        let variables = self.weights[stage].variables;
        if self.has_gpu || self.config.zero.stage == 0 { packs.min(variables) } else { variables }
    }

    /// What a copy to or from `tier` adds.
    fn offloading(&self, tier: Tier, bytes: f64) -> Traffic {
        let bits_per_second = match tier {
            Tier::Device => return Traffic::default(),
            Tier::Disk => self.config.sim.disk_bandwidth,
            _ => self.config.sim.copy_bandwidth,
        };
        Traffic { seconds: 8.0 * bytes / bits_per_second as f64, bytes: 0.0 }
    }

    fn working_bytes(&self) -> f64 {
        let Config { zero, train, .. } = self.config;
        if train.precision == DType::F32 { zero.param_dtype } else { train.precision }.size() as f64
    }

    /// What brings a stage's weights to one pass.
    fn gathers(&self, stage: usize) -> Traffic {
        let (all, shards) = (self.weights[stage].all, self.shards());
        let (bytes, tier) = (all * self.working_bytes(), self.config.offload.params);
        match self.config.zero.stage {
            3 => {
                self.links.collective(AllGather, shards, self.calls(stage, all), bytes)
                    + self.offloading(tier, bytes / shards.size as f64)
            }
            _ => self.offloading(tier, bytes),
        }
    }

    fn reduction(&self, stage: usize) -> Traffic {
        let (trained, shards) = (self.weights[stage].trained, self.shards());
        let replicas = self.sizes.data_and_context().size / shards.size;
        let (calls, own) = (self.calls(stage, trained), trained * WIDE / shards.size as f64);
        let replicas = Line { size: replicas, stride: shards.stride * shards.size };
        self.links.collective(ReduceScatter, shards, calls, trained * WIDE)
            + self.links.collective(AllReduce, replicas, calls, own)
            + self.offloading(self.config.offload.grads, own)
    }

    fn sum_of_tied_gradients(&self) -> f64 {
        let ranks = self.sizes.along(Axis::Pipeline);
        if ranks.size == 1 || !self.model.is_tied {
            return 0.0;
        }
        let bytes = self.weights[0].trained_embedding * WIDE / self.shards().size as f64;
        let both = self.links.between_stages(ranks, [0, ranks.size - 1], bytes);
        self.beside(0.0, both) + self.moving(4.0 * bytes)
    }

    /// The norm, the optimizer, and the gathers after it.
    fn update(&self, stage: usize) -> f64 {
        let (Self { config, links, .. }, shards, trained) =
            (self, self.shards(), self.weights[stage].trained);
        let (own, state) =
            (trained / shards.size as f64, (1 + config.optimizer.method().moments()) as f64 * WIDE);
        let gathers = match config.zero.stage {
            1 | 2 => links.collective(
                AllGather,
                shards,
                self.calls(stage, trained),
                trained * self.working_bytes(),
            ),
            _ => Traffic::default(),
        };
        let copies = self.offloading(config.offload.optimizer, own * state);
        self.beside(self.moving(own * (2.0 * state + 2.0 * WIDE)), gathers + copies)
    }
}

fn longest(times: impl Iterator<Item = f64>) -> f64 {
    times.fold(0.0, f64::max)
}
