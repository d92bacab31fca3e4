//! A micro-batch's gradients, each reduced to its owners' shards as soon as it is ready.

use std::collections::VecDeque;

use futures_util::FutureExt;
use rankwise_actors::offload::arena_mut;
use rankwise_engine::gradient::add;
use rankwise_engine::update::squares;

use super::Sharded;
use super::kept::Open;
use super::layout::{Split, WINDOW};
use crate::offload::OnDevice;
use crate::{Pending, ReduceOp, Result};

#[derive(Default)]
struct Own {
    /// Whole and padded, until its reduction starts.
    values: Option<OnDevice>,
    is_ready: bool,
    /// In any micro-batch of this step.
    is_used: bool,
}

pub(super) struct Reductions {
    own: Vec<Own>,
    /// How many have started in this micro-batch, counted from the model's end.
    started: usize,
    running: VecDeque<(usize, Pending<OnDevice>)>,
    /// Reduced shards on their way off the device, each with its length.
    leaving: VecDeque<(usize, Pending<()>)>,
    /// The values in both.
    in_flight: usize,
}

impl Reductions {
    pub(super) fn new(variables: usize) -> Self {
        let own = (0..variables).map(|_| Own::default()).collect();
        Self { own, started: 0, running: VecDeque::new(), leaving: VecDeque::new(), in_flight: 0 }
    }

    pub(super) fn is_begun(&self) -> bool {
        self.own.iter().any(|own| own.is_used || own.is_ready)
    }

    /// Whether this rank had a gradient for the variable in this step. It forgets that.
    pub(super) fn take_use(&mut self, variable: usize) -> bool {
        std::mem::take(&mut self.own[variable].is_used)
    }
}

impl Sharded {
    /// See [`Gradients::write`](crate::sync::Gradients::write).
    pub fn write(&mut self, variable: usize, write: impl FnOnce(&mut [f32], bool)) -> Result<()> {
        let name = &self.variable(variable, "a gradient")?.name;
        let (split, own) = (self.units[variable].split, &self.reductions.own[variable]);
        if split.is_frozen {
            return Ok(());
        }
        if own.is_ready {
            return Err(self.refuse("a gradient", format!("{name:?} was marked ready")));
        }
        let (has_value, earlier) =
            (own.values.is_some(), self.reductions.own[variable].values.take());
        let values = earlier.map_or_else(|| self.allocate(split.padded()), Ok);
        let (values, own) = (self.or_fail(values)?, &mut self.reductions.own[variable]);
        own.is_used = true;
        write(&mut arena_mut(own.values.insert(values))[..split.size], has_value);
        Ok(())
    }

    fn check_len(&self, variable: usize, needed: usize, given: usize) -> Result<()> {
        let name = &self.variables[variable].name;
        match needed == given {
            true => Ok(()),
            false => {
                Err(self
                    .refuse("a gradient", format!("{name:?} needs {needed} values, not {given}")))
            }
        }
    }

    /// Adds `gradient` to a variable's gradient of this micro-batch.
    pub fn add(&mut self, variable: usize, gradient: &[f32]) -> Result<()> {
        self.check_len(variable, self.variable(variable, "a gradient")?.size(), gradient.len())?;
        self.write(variable, |sum, has_value| {
            if has_value { add(sum, gradient) } else { sum.copy_from_slice(gradient) }
        })
    }

    /// Adds a gradient that is zero outside `rows`, which may repeat. It is reduced as a dense one.
    pub fn add_rows(&mut self, variable: usize, rows: &[usize], values: &[f32]) -> Result<()> {
        let found = self.variable(variable, "a gradient")?;
        found.check_rows(rows).map_err(|problem| self.refuse("a gradient", problem))?;
        self.check_len(variable, rows.len().saturating_mul(found.width()), values.len())?;
        let variables = self.variables.clone();
        // A new gradient is all zeros.
        self.write(variable, |sum, _| variables[variable].add_rows(sum, true, rows, values))
    }

    /// Says that this rank has nothing more to add to a variable's gradient: from stage 2 in this
    /// micro-batch, and otherwise in this step. Gradients are reduced from the model's end, each once it
    /// and those behind it are ready, and leave the device then. At stage 3, all ranks must mark the
    /// variables that are gathered at the same points, whether they have a gradient or not.
    pub fn ready(&mut self, variable: usize) -> Result<()> {
        self.variable(variable, "a gradient")?;
        self.reductions.own[variable].is_ready = true;
        let started = self.start_reductions();
        self.or_fail(started)
    }

    /// Ends a micro-batch that is not the step's last. From stage 2, this is a collective.
    pub fn next_micro_batch(&mut self) -> Result<()> {
        self.check_health()?;
        let ended = self
            .end_pass()
            .and_then(|()| if self.stage >= 2 { self.reduce_the_rest() } else { Ok(()) });
        self.or_fail(ended)
    }

    pub(super) fn reduce_the_rest(&mut self) -> Result<()> {
        self.reductions.own.iter_mut().for_each(|own| own.is_ready = true);
        self.start_reductions()?;
        for &variable in self.order.clone().iter() {
            if let Split { is_frozen: false, is_reduced_last: true, .. } =
                self.units[variable].split
            {
                self.start_reduction(variable)?;
            }
        }
        self.reductions.started = 0;
        self.reductions.own.iter_mut().for_each(|own| own.is_ready = false);
        Ok(())
    }

    fn start_reductions(&mut self) -> Result<()> {
        while let Some(&variable) = self.order.iter().nth_back(self.reductions.started)
            && let Split { is_frozen, is_reduced_last, .. } = self.units[variable].split
            && (self.reductions.own[variable].is_ready || is_frozen || is_reduced_last)
        {
            self.reductions.started += 1;
            if !is_frozen && !is_reduced_last {
                self.start_reduction(variable)?;
            }
        }
        while self.settle_one(false)? {}
        Ok(())
    }

    fn start_reduction(&mut self, variable: usize) -> Result<()> {
        let (split, own) =
            (self.units[variable].split, self.reductions.own[variable].values.take());
        // Memory stays bounded when the links or the disk are slower than the backward pass.
        while self.reductions.in_flight > WINDOW / size_of::<f32>() && self.settle_one(true)? {}
        let mut whole = own.map_or_else(|| self.allocate(split.padded()), Ok)?;
        let shard = (split.parts > 1).then(|| self.allocate(split.shard)).transpose()?;
        let group = self.gradients.group.named(self.variables[variable].name.as_str());
        let reduction = self.gradients.lane.run(async move || {
            let input = std::mem::take(arena_mut(&mut whole));
            let group = group.room(size_of::<f32>() * (split.padded() + split.shard)).await;
            let Some(mut shard) = shard else {
                *arena_mut(&mut whole) = group.all_reduce(input, ReduceOp::Sum).await?;
                return Ok(whole);
            };
            let output = std::mem::take(arena_mut(&mut shard));
            *arena_mut(&mut shard) = group.reduce_scatter(input, output, ReduceOp::Sum).await?.1;
            Ok(shard)
        });
        self.reductions.running.push_back((variable, reduction));
        self.reductions.in_flight += split.padded();
        Ok(())
    }

    /// Takes the oldest transfer or reduction that has ended, or if `waits` one that is to end. It says
    /// whether there was one.
    pub(super) fn settle_one(&mut self, waits: bool) -> Result<bool> {
        fn take<T>(
            queue: &mut VecDeque<(usize, Pending<T>)>,
            waits: bool,
            wait: impl FnOnce(Pending<T>) -> Result<T>,
        ) -> Option<(usize, Result<T>)> {
            let ended = (&mut queue.front_mut()?.1).now_or_never();
            let (key, pending) = queue.pop_front_if(|_| ended.is_some() || waits)?;
            Some((key, ended.unwrap_or_else(|| wait(pending))))
        }
        if let Some((len, left)) =
            take(&mut self.reductions.leaving, waits, |it| self.offload.wait(it))
        {
            self.reductions.in_flight -= len;
            return left.map(|()| true);
        }
        let Some((variable, reduced)) = take(&mut self.reductions.running, waits, Pending::wait)
        else {
            return Ok(false);
        };
        let (unit, reduced) = (&mut self.units[variable], reduced?);
        let sum = match unit
            .squares
            .map(|_| unit.gradient.take(&self.offload, false)?.wait(&self.offload))
            .transpose()?
        {
            None => Open::Device(reduced),
            Some(mut earlier) => {
                match earlier {
                    Open::Device(_) => add(&mut earlier, &Open::Device(reduced)),
                    Open::Host(_) => {
                        add(&mut earlier, &self.offload.wait(self.offload.download(reduced))?)
                    }
                }
                earlier
            }
        };
        unit.squares = Some(squares(&sum));
        self.reductions.in_flight -= unit.split.padded();
        if let Some(leaving) = unit.gradient.put(&self.offload, sum)? {
            self.reductions.leaving.push_back((unit.split.shard, leaving));
            self.reductions.in_flight += unit.split.shard;
        }
        Ok(true)
    }

    /// Waits for gradients to leave the device, until it has room for `len` values or none are left.
    pub(super) fn make_room(&mut self, len: usize) -> Result<()> {
        while self.offload.room() / size_of::<f32>() < len && self.settle_one(true)? {}
        Ok(())
    }

    pub(super) fn allocate(&mut self, len: usize) -> Result<OnDevice> {
        self.make_room(len)?;
        self.offload.allocate(len)
    }
}
