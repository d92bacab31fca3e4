//! The one loop that reduces gradients: pieces lie in buckets, which start in a fixed order as they
//! become complete.

use std::collections::HashMap;
use std::mem::take;
use std::ops::Range;

use rankwise_actors::lane::Lane;
use rankwise_actors::offload::{OnDevice, Tier, tensor, tensor_mut};
use rankwise_engine::compute::{Tensor, ViewMut};
use rankwise_engine::gradient::Gradient;
use rankwise_engine::kernel::compress::ABSENT;
use rankwise_engine::pack::first_pack;

use super::flights::{Flight, Flights};
use super::footprint::{WINDOW, Windows};
use super::plan::{Method, Plan};
use super::reduction::{Compression, Contents, Hybrid, Reduction};
use super::sharding::Sharding;
use super::tiered::{Memory, Opening, Tiered};
use crate::{CollectiveCommunication, DType, Error, Group, Pending, ReduceOp, Result};

/// How ZeRO divides and places the results.
#[derive(Clone, Copy)]
pub(super) struct Zero<'a> {
    pub(super) shardings: &'a [Sharding],
    /// Where results wait for the step.
    pub(super) tier: Tier,
    pub(super) hybrid: Option<&'a Hybrid>,
    pub(super) windows: Windows,
}

pub(super) struct Bucket {
    pub(super) reduction: Reduction,
    pieces: Vec<usize>,
    /// Whether it waits for the end of the pass.
    is_last: bool,
    /// Whether this round goes without it.
    is_left_out: bool,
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
    /// Where ordered sums end up, if that part is only a slice of this rank's shard.
    pub(super) gathered: Option<Tiered>,
    pub(super) has_result: bool,
    /// That result on its way back to the device, while the next round's is reduced.
    pub(super) earlier: Option<Opening>,
    /// The sum of that result's squares, if it has left the device. Ordered sums always have it, exactly.
    pub(super) squares: Option<Tensor>,
}

impl Bucket {
    /// What the optimizer takes, once the step's reductions have ended.
    pub(super) fn gradient(&self) -> &Tiered {
        self.gathered.as_ref().unwrap_or(&self.result)
    }

    pub(super) fn gradient_mut(&mut self) -> &mut Tiered {
        self.gathered.as_mut().unwrap_or(&mut self.result)
    }
}

pub(super) struct Buckets {
    pub(super) group: Group,
    /// All calls of the group go through it, since some reductions are several calls.
    pub(super) lane: Lane,
    /// In the order in which they start.
    pub(super) all: Vec<Bucket>,
    /// For each piece that is reduced, its bucket and its range there.
    pub(super) places: Vec<Option<(usize, Range<usize>)>>,
    pub(super) is_zero: bool,
    /// Whether each variable is a bucket of its own, which takes up room only while it is in use.
    is_transient: bool,
    pub(super) hybrid: Option<Hybrid>,
    /// How many have started in this round of reductions.
    started: usize,
    /// How many have ended in this step.
    pub(super) finished: usize,
    pub(super) flights: Flights,
    windows: Windows,
    pub(super) memory: Memory,
}

/// Each reduction with its pieces, in no order.
fn fill_buckets(
    group: &Group,
    plan: &Plan,
    op: ReduceOp,
    zero: Option<Zero<'_>>,
    is_ordered: bool,
) -> Vec<(Reduction, Vec<usize>)> {
    let limit = group.config().bytes_per_pack / size_of::<f32>();
    let (mut all, mut open) = (Vec::<(Reduction, Vec<usize>)>::new(), HashMap::<_, usize>::new());
    for (number, piece) in plan.pieces.iter().enumerate() {
        let Method::Reduced(synchronizer) = &piece.method else { continue };
        let variable = &plan.variables[piece.variable];
        let row_width = variable.is_sparse.then_some(piece.cut.width);
        let is_fused = row_width.is_none() && zero.is_none() && !is_ordered;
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
            _ if zero.is_some() || is_ordered => group.named(variable.name.as_str()),
            CollectiveCommunication::AUTO => group.clone(),
            spec => group.with_communication(spec),
        };
        let sharding = zero.map(|zero| zero.shardings[piece.variable]);
        let (len, shards) = sharding.map_or((piece.cut.len(), 1), |it| (it.padded(), it.parts));
        let compressor = synchronizer.compressor;
        let hybrid = zero.and_then(|zero| zero.hybrid).filter(|_| !is_ordered);
        let hybrid = hybrid.map(|it| it.named(&variable.name));
        all.push((
            Reduction { group, op, compressor, row_width, len, shards, hybrid, is_ordered },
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
        let is_ordered = memory.compute.is_ordered;
        let is_transient = zero.is_some() || is_ordered;
        let bucket = |(reduction, pieces): (Reduction, Vec<usize>)| {
            let is_lasting = !is_transient && reduction.row_width.is_none();
            let tier = zero.map_or(Tier::Device, |zero| zero.tier);
            let lasting = || match reduction.is_packed() {
                true => memory.zeros(reduction.padded_len()),
                false => memory.shared_zeros(&group, reduction.padded_len()),
            };
            Ok(Bucket {
                is_last: zero.is_some_and(|it| {
                    it.shardings[plan.pieces[pieces[0]].variable].is_reduced_last
                }),
                is_left_out: false,
                ready: 0,
                absent: Vec::new(),
                local: is_lasting.then(lasting).transpose()?,
                rows: Gradient::default(),
                compression: Some(reduction.compression()),
                result: Tiered::new(&memory.offload, reduction.result_len(), tier)?,
                gathered: (is_ordered && reduction.shards < group.size())
                    .then(|| Tiered::new(&memory.offload, reduction.gathered_len(), tier))
                    .transpose()?,
                has_result: false,
                earlier: None,
                squares: None,
                reduction,
                pieces,
            })
        };
        let mut all = fill_buckets(&group, plan, op, zero, is_ordered)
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
        let mut windows =
            zero.map_or(Windows { reductions: WINDOW, ..Windows::default() }, |it| it.windows);
        if is_ordered {
            windows.pack = 0;
        }
        let largest = all.iter().map(|bucket| bucket.reduction.result_len()).max().unwrap_or(0);
        let reserve =
            if memory.compute.has_streams || is_ordered { largest + windows.pack } else { 0 };
        Ok(Self {
            lane: Lane::new(group.runtime()),
            is_zero: zero.is_some(),
            is_transient,
            hybrid: zero.and_then(|zero| zero.hybrid.cloned()),
            started: 0,
            finished: 0,
            flights: Flights::new(reserve),
            windows,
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

    /// Has this round go without the bucket of a piece. All ranks must do so.
    #[cfg(feature = "candle")]
    pub(super) fn leave_out(&mut self, piece: usize) {
        self.places[piece].iter().for_each(|(bucket, _)| self.all[*bucket].is_left_out = true);
    }

    /// Starts the buckets that are complete and whose turn it is, and takes those that have ended.
    pub(super) fn advance(&mut self, is_end_of_pass: bool) -> Result<()> {
        let is_due = |it: &Bucket| it.ready == it.pieces.len() && (is_end_of_pass || !it.is_last);
        while let pack = self.next_pack()
            && !pack.is_empty()
            && self.all[pack.clone()].iter().all(is_due)
        {
            self.started = pack.end;
            self.start(pack)?;
        }
        // With streams, taking a result makes the device wait for it, so that is left to the window.
        if self.memory.compute.has_streams { Ok(()) } else { self.settle_ended() }
    }

    /// The buckets that share the next call.
    fn next_pack(&self) -> Range<usize> {
        let first =
            self.started + self.all[self.started..].iter().take_while(|it| it.is_left_out).count();
        let rest = &self.all[first..];
        let alike = rest.iter().take_while(|it| it.is_last == rest[0].is_last && !it.is_left_out);
        let limit = if self.group.size() > 1 { self.windows.pack } else { 0 };
        let count = first_pack(alike.map(|bucket| bucket.reduction.padded_len().max(1)), limit);
        first..first + count
    }

    /// A dense bucket's gradients, with what this rank lacks marked as such.
    fn take_dense(&mut self, index: usize) -> Result<OnDevice> {
        let mut dense = self.take_local(index)?;
        for range in self.all[index].absent.drain(..) {
            self.memory.kernels().fill(tensor_mut(&mut dense).view_mut().columns(range), ABSENT)?;
        }
        Ok(dense)
    }

    fn start(&mut self, pack: Range<usize>) -> Result<()> {
        // Memory stays bounded when the links or the disk are slower than the backward pass.
        while self.is_transient
            && self.flights.len() > self.windows.reductions
            && self.settle_one()?
        {}
        let mut reduction = self.all[pack.start].reduction.clone();
        let mut dense = if pack.len() > 1 {
            let parts = pack.clone().map(|it| self.take_dense(it)).collect::<Result<Vec<_>>>()?;
            reduction.len = parts.iter().map(OnDevice::len).sum();
            self.make_room(reduction.len)?;
            let parts = Vec::from_iter(parts.iter().map(|part| tensor(part).view()));
            Some(self.memory.fuse(&parts, reduction.shards, DType::F32)?)
        } else if reduction.is_ordered {
            Some(self.take_dense(pack.start).and_then(|dense| self.by_rank(dense, &reduction))?)
        } else {
            reduction.row_width.is_none().then(|| self.take_dense(pack.start)).transpose()?
        };
        let shard = reduction.output_len().map(|len| {
            self.make_room(len)?;
            self.memory.empty(len)
        });
        let (shard, bucket) = (shard.transpose()?, &mut self.all[pack.start]);
        let mut on_host = take(&mut bucket.rows);
        if let Some(values) = dense.as_mut().map(tensor_mut).filter(|_| reduction.is_packed()) {
            on_host.values = self.memory.kernels().to_host(take(values))?.into_vec()?;
        }
        dense.iter().chain(&shard).try_for_each(|values| tensor(values).mark_ready())?;
        let compression = bucket.compression.take().unwrap_or_default();
        let contents = Contents { dense, shard, on_host, compression };
        let (len, (sender, source)) = (reduction.padded_len(), self.memory.offload.source());
        reduction.take_turns(&self.memory.compute);
        let reduced = self.lane.run(|| reduction.run(contents, sender));
        let fetched = pack.clone().map(|index| self.prefetch_result(index)).sum::<Result<usize>>();
        self.flights
            .push(Flight::Reducing(pack, reduced, source), len + *fetched.as_ref().unwrap_or(&0));
        fetched.map(drop)
    }

    /// Queues a call on the host's values behind the buckets that have started.
    pub(super) fn call<T, F>(&self, call: impl FnOnce(Group) -> F + Send + 'static) -> Pending<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + 'static,
    {
        let group = self.group.between_hosts();
        self.lane.run(|| call(group))
    }

    /// Begins another round of reductions, whose results add to those so far.
    pub(super) fn next_round(&mut self) {
        self.started = 0;
        self.all.iter_mut().for_each(|bucket| (bucket.ready, bucket.is_left_out) = (0, false));
    }

    /// Drops the results of a step.
    pub(super) fn clear(&mut self) {
        self.next_round();
        self.finished = 0;
        for bucket in &mut self.all {
            (bucket.has_result, bucket.squares) = (false, None);
            bucket.local = bucket.result.vacate().filter(|_| !self.is_transient);
            bucket.gradient_mut().vacate();
        }
    }
}

/// Where a ready piece's gradient is.
pub(super) enum Source {
    /// In its [slot](Buckets::slot).
    InPlace,
    /// On the host.
    Apart(Gradient),
}
