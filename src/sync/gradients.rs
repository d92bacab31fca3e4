//! Gradients in buckets, each all-reduced as soon as it is complete.

use std::fmt;
use std::ops::Range;

use futures_util::FutureExt;
use rankwise_engine::error;

use super::agreement::common_order;
use crate::{Error, Group, Pending, ReduceOp, Result};

struct Variable {
    bucket: usize,
    range: Range<usize>,
    /// Whether its range holds this step's gradient: this rank's, and after `finish` anyone's.
    has_value: bool,
    is_ready: bool,
}

#[derive(Default)]
struct Bucket {
    /// Empty while the bucket is with its call.
    values: Vec<f32>,
    variables: Vec<usize>,
    call: Option<Pending<Vec<f32>>>,
}

/// The `f32` gradients of a model's variables, reduced over a group while the backward pass still
/// runs.
///
/// In each step, [`write`](Self::write) each gradient and mark it [`ready`](Self::ready), then
/// [`finish`](Self::finish), [`get`](Self::get) the results, and [`clear`](Self::clear). Variables
/// are fused into buckets of `collective.bytes_per_pack`. The buckets start in one fixed order, so
/// ranks may finish their gradients in any order, or have none.
pub struct Gradients {
    /// A group of its own, since ranks start their buckets at different points of their programs.
    group: Group,
    op: ReduceOp,
    variables: Vec<Variable>,
    order: Vec<usize>,
    buckets: Vec<Bucket>,
    started: usize,
    finished: usize,
    is_finished: bool,
    failure: Option<Error>,
}

impl Gradients {
    /// Sets up the gradients of `variables`, each a name and a shape. This is a collective, and it
    /// blocks. Later calls name a variable by its index in this list.
    ///
    /// Ranks are matched by name. Rank 0 should list the variables in the order in which their
    /// gradients become ready, which is usually the reverse of the model's.
    pub fn new(group: &Group, variables: &[(String, Vec<usize>)], op: ReduceOp) -> Result<Self> {
        let group = group.blocking().split(0, 0)?.ok_or(Error::Closed)?.named("gradients");
        group.set_label("gradients");
        let order = common_order(&group, variables)?;
        let limit = group.config().bytes_per_pack / size_of::<f32>();
        let unplaced = |_| Variable { bucket: 0, range: 0..0, has_value: false, is_ready: false };
        let mut placed: Vec<_> = variables.iter().map(unplaced).collect();
        let (mut buckets, mut filled) = (Vec::<Bucket>::new(), 0_usize);
        for &index in &order {
            let (name, shape) = &variables[index];
            let len = shape.iter().fold(1_usize, |len, &size| len.saturating_mul(size));
            if len > isize::MAX as usize / 8 {
                return Err(error::refused(group.job_rank(), name, "no buffer can be that large"));
            }
            if buckets.is_empty() || filled + len > limit {
                buckets.push(Bucket::default());
                filled = 0;
            }
            let bucket = buckets.len() - 1;
            buckets[bucket].variables.push(index);
            (placed[index].bucket, placed[index].range) = (bucket, filled..filled + len);
            filled += len;
        }
        for bucket in &mut buckets {
            let len = bucket.variables.last().map_or(0, |&last| placed[last].range.end);
            let reserved = bucket.values.try_reserve_exact(len);
            reserved.map_err(|error| error::system("allocate the gradients", error))?;
            bucket.values.resize(len, 0.0);
        }
        Ok(Self {
            group,
            op,
            variables: placed,
            order,
            buckets,
            started: 0,
            finished: 0,
            is_finished: false,
            failure: None,
        })
    }

    /// The indices of the variables in rank 0's order, which all ranks can iterate alike.
    pub fn order(&self) -> &[usize] {
        &self.order
    }

    /// Lets `write` store a variable's gradient in its bucket. The flag says whether the slice
    /// already holds a gradient of this step to add to; if not, `write` must set every element.
    pub fn write(&mut self, variable: usize, write: impl FnOnce(&mut [f32], bool)) -> Result<()> {
        let Some(entry) = self.variables.get_mut(variable).filter(|entry| !entry.is_ready) else {
            let reason = format!("variable {variable} does not exist, or was marked ready");
            return Err(error::refused(self.group.job_rank(), "a gradient", reason));
        };
        let values = self.buckets[entry.bucket].values.get_mut(entry.range.clone());
        let values = values.ok_or_else(|| self.failure.clone().unwrap_or(Error::Closed))?;
        write(values, std::mem::replace(&mut entry.has_value, true));
        Ok(())
    }

    /// Adds `gradient` to a variable's gradient of this step.
    pub fn add(&mut self, variable: usize, gradient: &[f32]) -> Result<()> {
        let len = self.variables.get(variable).map_or(gradient.len(), |entry| entry.range.len());
        if len != gradient.len() {
            let reason = format!("variable {variable} has {len} elements, not {}", gradient.len());
            return Err(error::refused(self.group.job_rank(), "a gradient", reason));
        }
        self.write(variable, |sum, has_value| match has_value {
            true => sum.iter_mut().zip(gradient).for_each(|(sum, value)| *sum += value),
            false => sum.copy_from_slice(gradient),
        })
    }

    /// Says that this rank has nothing more to add to a variable's gradient in this step, and
    /// starts the buckets that this completes. Errors show in [`finish`](Self::finish).
    pub fn ready(&mut self, variable: usize) {
        if let Some(entry) = self.variables.get_mut(variable) {
            entry.is_ready = true;
        }
        while let Some(bucket) = self.buckets.get_mut(self.started)
            && self.failure.is_none()
            && bucket.variables.iter().all(|&index| self.variables[index].is_ready)
        {
            let entries = bucket.variables.iter().map(|&index| &self.variables[index]);
            for unused in entries.filter(|entry| !entry.has_value) {
                bucket.values[unused.range.clone()].fill(0.0);
            }
            let values = std::mem::take(&mut bucket.values);
            bucket.call = Some(self.group.all_reduce_when_room(values, self.op));
            self.started += 1;
        }
    }

    /// How many of this step's buckets have been reduced so far. It does not block.
    pub fn finished_buckets(&mut self) -> usize {
        self.collect();
        self.finished
    }

    /// Takes every variable as ready, and blocks until all are reduced. A rank that has no
    /// gradient for a variable counts as zeros.
    pub fn finish(&mut self) -> Result<()> {
        if self.is_finished {
            return Ok(());
        }
        (0..self.variables.len()).for_each(|variable| self.ready(variable));
        let mut used: Vec<_> = self.order.iter().map(|&i| self.variables[i].has_value).collect();
        // It is queued behind the buckets, so they have all ended when it has.
        let outcome = self.group.blocking().all_reduce(&mut used, ReduceOp::Or);
        self.collect();
        outcome.map_err(|error| self.failure.get_or_insert(error).clone())?;
        for (&index, used) in self.order.iter().zip(used) {
            self.variables[index].has_value = used;
        }
        self.is_finished = true;
        Ok(())
    }

    /// Fails the reduction on all ranks, with an error that gives `reason`.
    pub fn abort(&self, reason: impl fmt::Display) {
        self.group.abort(reason);
    }

    fn collect(&mut self) {
        while let Some(bucket) = self.buckets.get_mut(self.finished)
            && let Some(outcome) = bucket.call.as_mut().and_then(FutureExt::now_or_never)
        {
            bucket.call = None;
            match outcome {
                Ok(values) => (bucket.values, self.finished) = (values, self.finished + 1),
                Err(error) => self.failure = Some(error),
            }
        }
    }

    /// A variable's reduced gradient, after [`finish`](Self::finish). It is `None` if no rank had
    /// one, and such a variable should be left as it is.
    pub fn get(&self, variable: usize) -> Option<&[f32]> {
        let entry =
            self.variables.get(variable).filter(|entry| entry.has_value && self.is_finished)?;
        self.buckets[entry.bucket].values.get(entry.range.clone())
    }

    /// Finishes this step if that is still to do, so that all ranks end it alike, and starts a new
    /// one.
    pub fn clear(&mut self) -> Result<()> {
        self.finish()?;
        (self.started, self.finished, self.is_finished) = (0, 0, false);
        for entry in &mut self.variables {
            (entry.has_value, entry.is_ready) = (false, false);
        }
        Ok(())
    }
}

impl fmt::Debug for Gradients {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Gradients({} variables in {} buckets)", self.variables.len(), self.buckets.len())
    }
}
