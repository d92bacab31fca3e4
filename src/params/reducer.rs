//! A step's gradients by variable, from the first that is written until they are reduced.

use std::fmt;
use std::sync::{Arc, OnceLock};

use rankwise_engine::compute::{Target, View};
use rankwise_engine::error;
use rankwise_engine::gradient::Gradient;

use super::buckets::{Buckets, Source, Zero};
use super::own::Own;
use super::plan::Plan;
use super::tiered::Memory;
use super::{Compute, Variable};
use crate::{Error, Group, ReduceOp, Result};

#[derive(Default)]
pub(super) struct State {
    /// Whether this rank has a gradient that is yet to be reduced.
    has_value: bool,
    is_ready: bool,
    /// Whether there is a gradient in this step: this rank's, and after `finish` anyone's.
    pub(super) is_used: bool,
    own: Own,
    /// A result that is not one slice on the host, once it has been asked for as such.
    pub(super) assembled: OnceLock<Option<Vec<f32>>>,
}

/// Takes each variable's gradient, and reduces it while the backward pass goes on.
pub(crate) struct Reducer {
    pub(crate) plan: Arc<Plan>,
    pub(super) states: Vec<State>,
    /// The ready gradients of pieces that servers hold, for the store to send.
    pub(super) outgoing: Vec<(usize, Gradient)>,
    pub(super) is_finished: bool,
    /// The first failure of a reduction, which all later calls give.
    failure: Option<Error>,
    pub(super) buckets: Buckets,
}

impl Reducer {
    /// One that averages, with no weights beside it.
    pub(crate) fn averaging(group: Group, plan: Plan, compute: Compute) -> Result<Self> {
        let memory = Memory::start(&group, &Default::default(), &Default::default(), compute);
        Self::new(group, plan, ReduceOp::Average, None, memory)
    }

    pub(super) fn new(
        group: Group,
        plan: Plan,
        op: ReduceOp,
        zero: Option<Zero<'_>>,
        memory: Memory,
    ) -> Result<Self> {
        let buckets = Buckets::new(group.clone(), &plan, op, zero, memory);
        Ok(Self {
            buckets: buckets.inspect_err(|error| group.abort(error))?,
            states: plan.variables.iter().map(|_| State::default()).collect(),
            plan: Arc::new(plan),
            outgoing: Vec::new(),
            is_finished: false,
            failure: None,
        })
    }

    pub(crate) fn group(&self) -> &Group {
        &self.buckets.group
    }

    pub(crate) fn compute(&self) -> &Compute {
        &self.buckets.memory.compute
    }

    pub(crate) fn refuse(&self, call: &str, reason: impl fmt::Display) -> Error {
        error::refused(self.group().job_rank(), call, reason)
    }

    pub(crate) fn variable(&self, variable: usize, call: &str) -> Result<&Variable> {
        let found = self.plan.variables.get(variable);
        found.ok_or_else(|| self.refuse(call, format!("there is no variable {variable}")))
    }

    /// Refuses rows that the variable does not have.
    pub(crate) fn check_rows(
        &self,
        variable: usize,
        rows: &[usize],
        call: &str,
    ) -> Result<&Variable> {
        let variable = self.variable(variable, call)?;
        variable.check_rows(rows).map(|()| variable).map_err(|problem| self.refuse(call, problem))
    }

    /// Refuses a gradient unless it has `given` values where `needed` are, and comes in time.
    fn check(&self, variable: usize, needed: usize, given: usize) -> Result<()> {
        let Variable { name, is_frozen, .. } = &self.plan.variables[variable];
        let problem = match self.states[variable].is_ready && !is_frozen {
            true => format!("{name:?} was marked ready"),
            false if needed != given => format!("{name:?} needs {needed} values, not {given}"),
            false => return self.failure.clone().map_or(Ok(()), Err),
        };
        Err(self.refuse("a gradient", problem))
    }

    /// Runs what may fail a reduction, and remembers that.
    fn watch(&mut self, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        self.failure
            .clone()
            .map_or_else(|| work(self), Err)
            .inspect_err(|it| self.failure = Some(it.clone()))
    }

    /// The failure that has ended the reductions, if one has.
    pub(super) fn failure(&self) -> Option<&Error> {
        self.failure.as_ref()
    }

    /// The piece that is all of a dense variable and lies in a bucket.
    pub(super) fn home(&self, variable: usize) -> Option<usize> {
        let (number, piece) = self.plan.pieces_of(variable).next()?;
        let is_sparse = self.plan.variables[variable].is_sparse;
        (piece.cut.is_whole && piece.serving().is_none() && !is_sparse).then_some(number)
    }

    /// Lets `write` store a variable's gradient where it is reduced, as a matrix. For a frozen variable
    /// it is not called.
    pub(crate) fn write(
        &mut self,
        variable: usize,
        write: impl FnOnce(Target<'_>) -> Result<()>,
    ) -> Result<()> {
        let is_frozen = self.variable(variable, "a gradient")?.is_frozen;
        self.check(variable, 0, 0)?;
        if is_frozen {
            return Ok(());
        }
        self.watch(|this| {
            let (home, found) = (this.home(variable), &this.plan.variables[variable]);
            let state = &mut this.states[variable];
            let view = match home {
                Some(piece) => this.buckets.slot(piece)?.reshape(found.matrix())?,
                None => state.own.dense(this.buckets.memory.kernels(), found)?,
            };
            state.is_used = true;
            write(Target { view, adds: std::mem::replace(&mut state.has_value, true) })
        })
    }

    /// Does as [`write`](Self::write) with a slice of the host's, and whether that holds a gradient.
    pub(crate) fn write_slice(
        &mut self,
        variable: usize,
        write: impl FnOnce(&mut [f32], bool),
    ) -> Result<()> {
        let compute = self.compute().clone();
        self.write(variable, |Target { view, adds }| {
            if !view.view().is_on_gpu() {
                return view.host().map(|values| write(values, adds));
            }
            let (shape, mut values) = (view.view().shape(), compute.to_vec(view.view())?);
            write(&mut values, adds);
            compute
                .with_uploaded(&values, |values| compute.kernels.copy(values.reshape(shape)?, view))
        })
    }

    /// Adds `f32` values on the device to a variable's gradient.
    pub(crate) fn add(&mut self, variable: usize, gradient: View<'_>) -> Result<()> {
        self.check(variable, self.variable(variable, "a gradient")?.size(), gradient.len())?;
        let kernels = self.compute().kernels.clone();
        self.write(variable, |Target { view, adds }| {
            let sum = view.reshape(gradient.shape())?;
            if adds { kernels.add(gradient, sum) } else { kernels.copy(gradient, sum) }
        })
    }

    /// Adds the host's values to a variable's gradient.
    pub(crate) fn add_slice(&mut self, variable: usize, gradient: &[f32]) -> Result<()> {
        self.compute().clone().with_uploaded(gradient, |gradient| self.add(variable, gradient))
    }

    /// Adds each row of `values` on the device to that of `rows`, unless that is `NO_ROW`.
    pub(crate) fn add_rows(
        &mut self,
        variable: usize,
        rows: &[u32],
        values: View<'_>,
    ) -> Result<()> {
        let kernels = self.compute().kernels.clone();
        self.write(variable, |Target { mut view, adds }| {
            if !adds {
                kernels.fill(view.reborrow(), 0.0)?;
            }
            kernels.add_rows(values, rows, view)
        })
    }

    /// Adds a gradient of the host's that is zero outside `rows`. A sparse variable's stays sparse.
    pub(crate) fn add_row_slices(
        &mut self,
        variable: usize,
        rows: &[usize],
        values: &[f32],
    ) -> Result<()> {
        let found = self.check_rows(variable, rows, "a gradient")?;
        let (width, is_sparse) = (found.width(), found.is_sparse && !found.is_frozen);
        self.check(variable, rows.len().saturating_mul(width), values.len())?;
        if is_sparse {
            let state = &mut self.states[variable];
            state.own.add_rows(rows, values);
            (state.has_value, state.is_used) = (true, true);
            return Ok(());
        }
        let numbers = rows.iter().map(|&row| u32::try_from(row + 1).map(|_| row as u32));
        let numbers = numbers.collect::<Result<Vec<_>, _>>();
        let rows = numbers
            .map_err(|_| self.refuse("a gradient", "so many rows need a sparse variable"))?;
        self.compute().clone().with_uploaded(values, |values| {
            self.add_rows(variable, &rows, values.reshape([rows.len(), width])?)
        })
    }

    /// Takes a variable's gradient as complete, and starts the buckets that this completes.
    pub(crate) fn ready(&mut self, variable: usize) -> Result<()> {
        self.watch(|this| this.hand_over(variable).and_then(|()| this.buckets.advance(false)))
    }

    /// Has this round go without a variable that has a bucket of its own. All ranks must do so.
    #[cfg(feature = "candle")]
    pub(crate) fn leave_out(&mut self, variable: usize) {
        self.states[variable].is_ready = true;
        self.plan.spans[variable].clone().for_each(|piece| self.buckets.leave_out(piece));
    }

    fn hand_over(&mut self, variable: usize) -> Result<()> {
        let Some(state) = self.states.get_mut(variable).filter(|state| !state.is_ready) else {
            return Ok(());
        };
        state.is_ready = true;
        let has_value = std::mem::take(&mut state.has_value);
        if let Some(piece) = self.home(variable) {
            return self.buckets.ready(piece, has_value.then_some(Source::InPlace));
        }
        let (kernels, found) = (self.buckets.memory.kernels(), &self.plan.variables[variable]);
        let mut own =
            has_value.then(|| self.states[variable].own.take(kernels, found)).transpose()?;
        for (number, piece) in self.plan.pieces_of(variable) {
            let share = match piece.cut.is_whole {
                true => own.take(),
                false => own.as_ref().map(|own| piece.cut.share(own.view())),
            };
            match piece.serving() {
                Some(_) => self.outgoing.extend(share.map(|share| (number, share))),
                None => self.buckets.ready(number, share.map(Source::Apart))?,
            }
        }
        Ok(())
    }

    /// Takes every variable as ready, and starts all buckets.
    fn flush(&mut self) -> Result<()> {
        self.plan.clone().order.iter().try_for_each(|&variable| self.hand_over(variable))?;
        self.buckets.advance(true)
    }

    /// Reduces the gradients so far, and takes more for the same step.
    pub(super) fn next_round(&mut self) -> Result<()> {
        self.watch(Self::flush)?;
        self.buckets.next_round();
        self.states.iter_mut().for_each(|state| state.is_ready = false);
        Ok(())
    }

    /// Whether anything has been written or marked in this step.
    pub(super) fn is_begun(&self) -> bool {
        self.states.iter().any(|state| state.is_used || state.is_ready)
    }

    /// How many of this step's buckets have been reduced so far. It does not block.
    pub(crate) fn finished_buckets(&mut self) -> usize {
        self.watch(|this| this.buckets.advance(false)).map_or(0, |()| self.buckets.finished)
    }

    /// Takes every variable as ready, and blocks until all are reduced.
    pub(crate) fn finish(&mut self) -> Result<()> {
        self.group().runtime().waiting().may_block()?;
        self.watch(|this| {
            this.flush()?;
            if !this.is_finished && this.plan.has_collectives() {
                let used =
                    Vec::from_iter(this.plan.order.iter().map(|&it| this.states[it].is_used));
                let used = this
                    .buckets
                    .call(|group| group.named("the end of a step").all_reduce(used, ReduceOp::Or));
                while this.buckets.settle_one()? {}
                if this.compute().is_ordered {
                    this.buckets.gather_slices()?;
                }
                for (&index, is_used) in this.plan.order.iter().zip(used.wait()?) {
                    this.states[index].is_used = is_used;
                }
            }
            this.is_finished = true;
            Ok(())
        })
    }

    /// Finishes this step if that is still to do, so that all ranks end it alike, and starts a new one.
    pub(crate) fn clear(&mut self) -> Result<()> {
        self.finish()?;
        self.buckets.clear();
        self.states.fill_with(State::default);
        self.is_finished = false;
        Ok(())
    }
}

impl fmt::Debug for Reducer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} variables in {} buckets", self.states.len(), self.buckets.all.len())
    }
}
