//! The one loop that reduces gradients: pieces lie in buckets, which start in a fixed order as they
//! become complete.

use std::collections::{HashMap, VecDeque};
use std::mem::take;
use std::ops::Range;

use futures_util::FutureExt;
use rankwise_actors::lane::Lane;
use rankwise_actors::offload::{OnDevice, Tier, tensor_mut};
use rankwise_engine::compute::ViewMut;
use rankwise_engine::gradient::Gradient;
use rankwise_engine::kernel::compress::ABSENT;

use super::footprint::WINDOW;
use super::plan::{Method, Plan};
use super::reduction::{Compression, Contents, Hybrid, Reduction};
use super::sharding::Sharding;
use super::tiered::{Memory, Open, Tiered};
use crate::{CollectiveCommunication, Error, Group, Pending, ReduceOp, Result};

/// Under ZeRO, each variable is a bucket of its own, which takes up room only while it is in use.
#[derive(Clone, Copy)]
pub(super) struct Zero<'a> {
    pub(super) shardings: &'a [Sharding],
    /// Where results wait for the step.
    pub(super) tier: Tier,
    pub(super) hybrid: Option<&'a Hybrid>,
}

pub(super) struct Bucket {
    pub(super) reduction: Reduction,
    pieces: Vec<usize>,
    /// Whether it waits for the end of the pass.
    is_last: bool,
    /// How many of its pieces are ready.
    ready: usize,
    /// The ranges of those for which this rank has no gradient.
    absent: Vec<Range<usize>>,
    /// This rank's dense gradients, until they are reduced.
    local: Option<OnDevice>,
    /// Of a sparse bucket: this rank's rows, and then all ranks'.
    pub(super) rows: Gradient,
    /// `None` while it is with its call, and for good if that fails.
    pub(super) compression: Option<Compression>,
    /// This rank's part of the dense sum over ranks and micro-batches.
    pub(super) result: Tiered,
    has_result: bool,
    /// The sum of that result's squares, if it has left the device.
    pub(super) squares: f64,
}

pub(super) struct Buckets {
    pub(super) group: Group,
    /// All calls of the group go through it, since some reductions are several calls.
    lane: Lane,
    /// In the order in which they start.
    pub(super) all: Vec<Bucket>,
    /// For each piece that is reduced, its bucket and its range there.
    pub(super) places: Vec<Option<(usize, Range<usize>)>>,
    pub(super) is_zero: bool,
    pub(super) hybrid: Option<Hybrid>,
    /// How many have started in this round of reductions.
    started: usize,
    /// How many have ended in this step.
    pub(super) finished: usize,
    running: VecDeque<(usize, Pending<Contents>)>,
    /// Results on their way off the device, each with its length.
    leaving: VecDeque<(usize, Pending<()>)>,
    /// The values in both.
    in_flight: usize,
    pub(super) memory: Memory,
}

/// Each reduction with its pieces, in no order.
fn fill_buckets(
    group: &Group,
    plan: &Plan,
    op: ReduceOp,
    zero: Option<Zero<'_>>,
) -> Vec<(Reduction, Vec<usize>)> {
    let limit = group.config().bytes_per_pack / size_of::<f32>();
    let (mut all, mut open) = (Vec::<(Reduction, Vec<usize>)>::new(), HashMap::<_, usize>::new());
    for (number, piece) in plan.pieces.iter().enumerate() {
        let Method::Reduced(synchronizer) = &piece.method else { continue };
        let variable = &plan.variables[piece.variable];
        let row_width = variable.is_sparse.then_some(piece.cut.width);
        let is_fused = row_width.is_none() && zero.is_none();
        if let Some((reduction, pieces)) = open.get(synchronizer).map(|&bucket| &mut all[bucket])
            && is_fused
            && reduction.len + piece.cut.len() <= limit
        {
            reduction.len += piece.cut.len();
            pieces.push(number);
            continue;
        }
        if is_fused {
            open.insert(synchronizer, all.len());
        }
        let group = match synchronizer.spec {
            _ if zero.is_some() => group.named(variable.name.as_str()),
            CollectiveCommunication::AUTO => group.clone(),
            spec => group.with_communication(spec),
        };
        let sharding = zero.map(|zero| zero.shardings[piece.variable]);
        let (len, shards) = sharding.map_or((piece.cut.len(), 1), |it| (it.padded(), it.parts));
        let compressor = synchronizer.compressor;
        let hybrid = zero.and_then(|zero| zero.hybrid).map(|it| it.named(&variable.name));
        all.push((
            Reduction { group, op, compressor, row_width, len, shards, hybrid },
            vec![number],
        ));
    }
    all
}

impl Buckets {
    pub(super) fn new(
        group: Group,
        plan: &Plan,
        op: ReduceOp,
        zero: Option<Zero<'_>>,
        memory: Memory,
    ) -> Result<Self> {
        let bucket = |(reduction, pieces): (Reduction, Vec<usize>)| {
            let is_lasting = zero.is_none() && reduction.row_width.is_none();
            let tier = zero.map_or(Tier::Device, |zero| zero.tier);
            Ok(Bucket {
                is_last: zero.is_some_and(|it| {
                    it.shardings[plan.pieces[pieces[0]].variable].is_reduced_last
                }),
                ready: 0,
                absent: Vec::new(),
                local: is_lasting.then(|| memory.zeros(reduction.padded_len())).transpose()?,
                rows: Gradient::default(),
                compression: Some(reduction.compression()),
                result: Tiered::new(&memory.offload, reduction.result_len(), tier)?,
                has_result: false,
                squares: 0.0,
                reduction,
                pieces,
            })
        };
        let mut all = fill_buckets(&group, plan, op, zero)
            .into_iter()
            .map(bucket)
            .collect::<Result<Vec<_>>>()?;
        all.sort_by_key(|bucket| (bucket.is_last, bucket.pieces.last().copied()));
        let mut places = vec![None; plan.pieces.len()];
        for (index, bucket) in all.iter().enumerate() {
            let mut filled = 0;
            for &piece in &bucket.pieces {
                places[piece] = Some((index, filled..filled + plan.pieces[piece].cut.len()));
                filled += plan.pieces[piece].cut.len();
            }
        }
        Ok(Self {
            lane: Lane::new(group.runtime()),
            is_zero: zero.is_some(),
            hybrid: zero.and_then(|zero| zero.hybrid.cloned()),
            started: 0,
            finished: 0,
            running: VecDeque::new(),
            leaving: VecDeque::new(),
            in_flight: 0,
            group,
            all,
            places,
            memory,
        })
    }

    /// Where a dense piece's gradient goes, until its bucket starts.
    pub(super) fn slot(&mut self, piece: usize) -> Result<ViewMut<'_>> {
        let (bucket, range) = self.places[piece].clone().ok_or(Error::Closed)?;
        let local = self.take_local(bucket)?;
        Ok(tensor_mut(self.all[bucket].local.insert(local)).view_mut().columns(range))
    }

    fn take_local(&mut self, bucket: usize) -> Result<OnDevice> {
        if let Some(local) = self.all[bucket].local.take() {
            return Ok(local);
        }
        let len = self.all[bucket].reduction.padded_len();
        self.make_room(len)?;
        self.memory.zeros(len)
    }

    /// Takes a piece as ready.
    pub(super) fn ready(&mut self, piece: usize, gradient: Option<Source>) -> Result<()> {
        let (bucket, range) = self.places[piece].clone().ok_or(Error::Closed)?;
        match (gradient, self.all[bucket].reduction.row_width) {
            (Some(Source::InPlace), _) => {}
            (Some(Source::Apart(rows)), Some(_)) => self.all[bucket].rows = rows,
            (None, Some(_)) => self.all[bucket].rows = Gradient::default(),
            (Some(Source::Apart(dense)), None) => {
                let kernels = self.memory.compute.kernels.clone();
                kernels.copy(kernels.upload(dense.values.into())?.view(), self.slot(piece)?)?;
            }
            (None, None) => self.all[bucket].absent.push(range),
        }
        self.all[bucket].ready += 1;
        Ok(())
    }

    /// Starts the buckets that are complete and whose turn it is, and takes those that have ended.
    pub(super) fn advance(&mut self, is_end_of_pass: bool) -> Result<()> {
        while let Some(bucket) = self.all.get(self.started)
            && bucket.ready == bucket.pieces.len()
            && (is_end_of_pass || !bucket.is_last)
        {
            self.start(self.started)?;
            self.started += 1;
        }
        while self.settle_one(false)? {}
        Ok(())
    }

    fn start(&mut self, index: usize) -> Result<()> {
        // Memory stays bounded when the links or the disk are slower than the backward pass.
        while self.is_zero && self.in_flight > WINDOW / size_of::<f32>() && self.settle_one(true)? {
        }
        let reduction = self.all[index].reduction.clone();
        let mut dense =
            reduction.row_width.is_none().then(|| self.take_local(index)).transpose()?;
        let shard = (reduction.shards > 1).then(|| {
            self.make_room(reduction.result_len())?;
            self.memory.empty(reduction.result_len())
        });
        let (bucket, kernels) = (&mut self.all[index], self.memory.kernels());
        let mut on_host = take(&mut bucket.rows);
        if let Some(values) = dense.as_mut().map(tensor_mut) {
            for range in bucket.absent.drain(..) {
                kernels.fill(values.view_mut().columns(range), ABSENT)?;
            }
            if reduction.is_packed() {
                on_host.values = kernels.to_host(take(values))?.into_vec()?;
            }
        }
        let compression = bucket.compression.take().unwrap_or_default();
        let contents = Contents { dense, shard: shard.transpose()?, on_host, compression };
        self.in_flight += reduction.padded_len();
        self.running.push_back((index, self.lane.run(|| reduction.run(contents))));
        Ok(())
    }

    /// Takes the oldest transfer or reduction that has ended, or if `waits` one that is to end. It says
    /// whether there was one.
    pub(super) fn settle_one(&mut self, waits: bool) -> Result<bool> {
        if let Some((len, left)) =
            pop_ended(&mut self.leaving, waits, |it| self.memory.offload.wait(it))
        {
            self.in_flight -= len;
            return left.map(|()| true);
        }
        let Some((index, contents)) = pop_ended(&mut self.running, waits, Pending::wait) else {
            return Ok(false);
        };
        let (bucket, Contents { dense, on_host, compression, .. }) =
            (&mut self.all[index], contents?);
        bucket.compression = Some(compression);
        self.in_flight -= bucket.reduction.padded_len();
        self.finished += 1;
        let Some(mut reduced) = dense else {
            bucket.rows = on_host;
            return Ok(true);
        };
        if bucket.reduction.is_packed() {
            *tensor_mut(&mut reduced) = self.memory.kernels().upload(on_host.values.into())?;
        }
        if let Some(leaving) = bucket.accumulate(&self.memory, reduced)? {
            self.leaving.push_back((bucket.reduction.result_len(), leaving));
            self.in_flight += bucket.reduction.result_len();
        }
        Ok(true)
    }

    /// Waits for gradients to leave the device, until it has room for `len` values or none are left.
    pub(super) fn make_room(&mut self, len: usize) -> Result<()> {
        while self.memory.offload.room() / size_of::<f32>() < len && self.settle_one(true)? {}
        Ok(())
    }

    /// Queues other calls of the group behind the buckets that have started.
    pub(super) fn call<T, F>(&self, call: impl FnOnce(Group) -> F + Send + 'static) -> Pending<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + 'static,
    {
        let group = self.group.clone();
        self.lane.run(|| call(group))
    }

    /// Begins another round of reductions, whose results add to those so far.
    pub(super) fn next_round(&mut self) {
        self.started = 0;
        self.all.iter_mut().for_each(|bucket| bucket.ready = 0);
    }

    /// Drops the results of a step.
    pub(super) fn clear(&mut self) {
        self.next_round();
        self.finished = 0;
        for bucket in &mut self.all {
            bucket.has_result = false;
            bucket.local = bucket.result.vacate().filter(|_| !self.is_zero);
        }
    }
}

impl Bucket {
    /// Adds a round's result to the step's. It gives the transfer if that leaves the device.
    fn accumulate(&mut self, memory: &Memory, reduced: OnDevice) -> Result<Option<Pending<()>>> {
        let offload = &memory.offload;
        let mut sum = Open::Device(reduced);
        if std::mem::replace(&mut self.has_result, true) {
            let mut earlier = self.result.take(memory, false)?.wait(offload)?;
            let reduced = match (&earlier, sum) {
                (Open::Host(_), Open::Device(it)) => {
                    Open::Host(offload.wait(offload.download(it))?)
                }
                (_, reduced) => reduced,
            };
            memory.kernels_for(&earlier).add(reduced.view(), earlier.view_mut())?;
            sum = earlier;
        }
        if let Tiered::Away(_) = self.result {
            self.squares = memory.kernels_for(&sum).sum_of_squares(&[sum.view()])?;
        }
        self.result.put(offload, sum)
    }
}

/// The first of `queue` with its outcome, if it has ended or this `waits`.
fn pop_ended<T>(
    queue: &mut VecDeque<(usize, Pending<T>)>,
    waits: bool,
    wait: impl FnOnce(Pending<T>) -> Result<T>,
) -> Option<(usize, Result<T>)> {
    let ended = (&mut queue.front_mut()?.1).now_or_never();
    let (key, pending) = queue.pop_front_if(|_| ended.is_some() || waits)?;
    Some((key, ended.unwrap_or_else(|| wait(pending))))
}

/// Where a ready piece's gradient is.
pub(super) enum Source {
    /// In its [slot](Buckets::slot).
    InPlace,
    /// On the host.
    Apart(Gradient),
}
