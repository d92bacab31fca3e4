//! The all-reduce synchronizer: pieces in buckets, each reduced as soon as it is complete.

use std::collections::HashMap;
use std::ops::Range;

use futures_util::FutureExt;
use rankwise_actors::lane::Lane;
use rankwise_engine::gradient::{Gradient, GradientView};
use rankwise_engine::kernel::compress::ABSENT;

use super::plan::{Method, Plan};
use super::reduction::{Contents, Reduction};
use crate::{CollectiveCommunication, Error, Group, Pending, ReduceOp, Result};

pub(super) struct Bucket {
    pub(super) reduction: Reduction,
    /// `None` while they are with their call, and for good if that fails.
    pub(super) contents: Option<Contents>,
    pieces: Vec<usize>,
    /// How many of those are ready in this step.
    ready: usize,
    call: Option<Pending<Contents>>,
}

pub(super) struct Buckets {
    pub(super) group: Group,
    /// All calls of the group go through it, since some reductions are several calls.
    lane: Lane,
    /// In the order in which they start.
    pub(super) all: Vec<Bucket>,
    /// For each piece that is all-reduced, its bucket and its range there.
    pub(super) places: Vec<Option<(usize, Range<usize>)>>,
    started: usize,
    finished: usize,
    failure: Option<Error>,
}

impl Buckets {
    pub(super) fn new(group: Group, plan: &Plan, op: ReduceOp) -> Result<Self> {
        let limit = group.config().bytes_per_pack / size_of::<f32>();
        let (mut all, mut open) = (Vec::<Bucket>::new(), HashMap::new());
        for (number, piece) in plan.pieces.iter().enumerate() {
            let Method::Reduced(synchronizer) = &piece.method else { continue };
            let row_width = plan.variables[piece.variable].is_sparse.then_some(piece.cut.width);
            let fits = |&&bucket: &&usize| {
                row_width.is_none() && all[bucket].reduction.len + piece.cut.len() <= limit
            };
            let bucket = open.get(synchronizer).filter(fits).copied().unwrap_or_else(|| {
                let group = match synchronizer.spec {
                    CollectiveCommunication::AUTO => group.clone(),
                    spec => group.with_communication(spec),
                };
                let compressor = synchronizer.compressor;
                let reduction = Reduction { group, op, compressor, row_width, len: 0 };
                all.push(Bucket {
                    reduction,
                    contents: None,
                    pieces: Vec::new(),
                    ready: 0,
                    call: None,
                });
                all.len() - 1
            });
            if row_width.is_none() {
                open.insert(synchronizer, bucket);
            }
            all[bucket].reduction.len += piece.cut.len();
            all[bucket].pieces.push(number);
        }
        all.sort_by_key(|bucket| bucket.pieces.last().copied());
        let mut places = vec![None; plan.pieces.len()];
        for (index, bucket) in all.iter_mut().enumerate() {
            bucket.contents = Some(bucket.reduction.allocate()?);
            let mut filled = 0;
            for &piece in &bucket.pieces {
                places[piece] = Some((index, filled..filled + plan.pieces[piece].cut.len()));
                filled += plan.pieces[piece].cut.len();
            }
        }
        let lane = Lane::new(group.runtime());
        Ok(Self { group, lane, all, places, started: 0, finished: 0, failure: None })
    }

    /// Where a dense piece's gradient goes, until its bucket starts.
    pub(super) fn slot(&mut self, piece: usize) -> Result<&mut [f32]> {
        let slot = self.places[piece].clone().and_then(|(bucket, range)| {
            let Bucket { reduction, contents, .. } = &mut self.all[bucket];
            Some(&mut reduction.values(contents.as_mut()?)[range])
        });
        slot.ok_or_else(|| self.failure.clone().unwrap_or(Error::Closed))
    }

    /// Takes a piece as ready, and starts the buckets that this completes.
    pub(super) fn ready(&mut self, piece: usize, gradient: Option<Source>) {
        let Some((bucket, range)) = self.places[piece].clone() else { return };
        let Bucket { reduction, contents: Some(contents), ready, .. } = &mut self.all[bucket]
        else {
            return;
        };
        match (gradient, reduction.row_width) {
            (Some(Source::InPlace), _) => {}
            (Some(Source::Apart(rows)), Some(_)) => contents.gradient = rows,
            (None, Some(_)) => contents.gradient = Gradient::default(),
            (Some(Source::Apart(dense)), None) => {
                reduction.values(contents)[range].copy_from_slice(&dense.values)
            }
            (None, None) => reduction.values(contents)[range].fill(ABSENT),
        }
        *ready += 1;
        while let Some(bucket) = self.all.get_mut(self.started)
            && bucket.ready == bucket.pieces.len()
            && let Some(contents) = bucket.contents.take()
        {
            let reduction = bucket.reduction.clone();
            bucket.call = Some(self.lane.run(|| reduction.run(contents)));
            self.started += 1;
        }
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

    /// Takes back the buckets that have been reduced, and counts those of this step.
    pub(super) fn collect(&mut self) -> Result<usize> {
        while let Some(bucket) = self.all.get_mut(self.finished)
            && let Some(outcome) = bucket.call.as_mut().and_then(FutureExt::now_or_never)
        {
            bucket.call = None;
            match outcome {
                Ok(contents) => {
                    (bucket.contents, self.finished) = (Some(contents), self.finished + 1)
                }
                Err(error) => self.failure = Some(error),
            }
        }
        self.failure.clone().map_or(Ok(self.finished), Err)
    }

    /// A piece's reduced gradient, once all are collected.
    pub(super) fn result(&self, piece: usize) -> Option<GradientView<'_>> {
        let (bucket, range) = self.places[piece].clone()?;
        let gradient = self.all[bucket].contents.as_ref()?.gradient.view();
        match gradient.rows {
            Some(_) => Some(gradient),
            None => Some(GradientView { rows: None, values: gradient.values.get(range)? }),
        }
    }

    pub(super) fn restart(&mut self) {
        (self.started, self.finished) = (0, 0);
        self.all.iter_mut().for_each(|bucket| bucket.ready = 0);
    }
}

/// Where a ready piece's gradient is.
pub(super) enum Source {
    /// In its [slot](Buckets::slot).
    InPlace,
    Apart(Gradient),
}
