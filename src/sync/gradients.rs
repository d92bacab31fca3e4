//! A step's gradients, from the first that is written to their reduction.

use std::fmt;
use std::sync::{Arc, OnceLock};

use rankwise_engine::error;
use rankwise_engine::gradient::{Gradient, GradientView, add};

use super::agreement::{common_plan, private_group};
use super::buckets::{Buckets, Source};
use super::own::Own;
use super::plan::Plan;
use super::{Strategy, Variable};
use crate::{Error, Group, ReduceOp, Result};

#[derive(Default)]
struct State {
    /// Whether there is a gradient in this step: this rank's, and after `finish` anyone's.
    has_value: bool,
    is_ready: bool,
    own: Own,
    /// A result that lies in several places, or in rows, once it has been asked for as a whole.
    assembled: OnceLock<Vec<f32>>,
}

/// The all-reduce synchronizer alone: the ranks' mean gradients, reduced while the backward pass
/// still runs, for an optimizer of your own.
///
/// In each step, [`add`](Self::add) each gradient and mark it [`ready`](Self::ready), then
/// [`finish`](Self::finish), [`get`](Self::get) the results, and [`clear`](Self::clear). Buckets
/// start in one fixed order, so ranks may finish their gradients in any order, or have none.
///
/// ```
/// use rankwise::sync::{Gradients, Strategy, Variable};
///
/// let variables = [Variable::dense("used", [2]), Variable::dense("unused", [2])];
/// rankwise::run(&rankwise::Config::with_ranks(2), |session| {
///     let mut gradients = Gradients::new(session.world(), &variables, &Strategy::default())?;
///     gradients.add(0, &[session.rank() as f32, 1.0])?;
///     gradients.finish()?;
///     assert_eq!(gradients.get(0), Some(&[0.5, 1.0][..]));
///     assert_eq!(gradients.get(1), None);
///     gradients.clear()
/// })?;
/// # Ok::<_, rankwise::Error>(())
/// ```
pub struct Gradients {
    pub(super) plan: Arc<Plan>,
    pub(super) buckets: Buckets,
    states: Vec<State>,
    /// The ready gradients of pieces that servers hold, for a replica to take.
    pub(super) outgoing: Vec<(usize, Gradient)>,
    is_finished: bool,
}

impl Gradients {
    /// Sets up the gradients of `variables`, for a strategy that has no parameter server. This is a
    /// collective, and it blocks. Later calls name a variable by its index in this list.
    ///
    /// Ranks are matched by name. Rank 0 should list the variables in the order in which the model
    /// uses them, so that gradients become ready in the reverse.
    pub fn new(group: &Group, variables: &[Variable], strategy: &Strategy) -> Result<Self> {
        let group = private_group(group, "gradients")?;
        let plan = common_plan(&group, strategy, variables, Ok(String::new()))?;
        if let Some(piece) = plan.pieces.iter().find(|piece| piece.serving().is_some()) {
            let problem = "a parameter server runs the optimizer itself, so it needs a `Replica`";
            return Err(error::variable(&variables[piece.variable].name, problem));
        }
        Self::of_plan(group, plan, ReduceOp::Average)
    }

    pub(super) fn of_plan(group: Group, plan: Plan, op: ReduceOp) -> Result<Self> {
        let buckets =
            Buckets::new(group.clone(), &plan, op).inspect_err(|error| group.abort(error))?;
        let states = plan.variables.iter().map(|_| State::default()).collect();
        Ok(Self { plan: Arc::new(plan), buckets, states, outgoing: Vec::new(), is_finished: false })
    }

    pub(super) fn refuse(&self, call: &str, reason: impl fmt::Display) -> Error {
        error::refused(self.buckets.group.job_rank(), call, reason)
    }

    pub(super) fn variable(&self, variable: usize, call: &str) -> Result<&Variable> {
        let found = self.plan.variables.get(variable);
        found.ok_or_else(|| self.refuse(call, format!("there is no variable {variable}")))
    }

    /// Refuses rows that the variable does not have.
    pub(super) fn check_rows(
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
        let name = &self.plan.variables[variable].name;
        let problem = match self.states[variable].is_ready {
            true => format!("{name:?} was marked ready"),
            false if needed != given => format!("{name:?} needs {needed} values, not {given}"),
            false => return Ok(()),
        };
        Err(self.refuse("a gradient", problem))
    }

    /// The piece that is all of a dense variable and lies in a bucket.
    fn home(&self, variable: usize) -> Option<usize> {
        let (number, piece) = self.plan.pieces_of(variable).next()?;
        let is_sparse = self.plan.variables[variable].is_sparse;
        (piece.cut.is_whole && piece.serving().is_none() && !is_sparse).then_some(number)
    }

    /// Lets `write` store a variable's gradient with no copy. The flag says whether the slice
    /// already holds a gradient of this step to add to; if not, `write` must set every element.
    /// For a frozen variable it is not called.
    pub fn write(&mut self, variable: usize, write: impl FnOnce(&mut [f32], bool)) -> Result<()> {
        self.variable(variable, "a gradient")?;
        self.check(variable, 0, 0)?;
        if self.plan.variables[variable].is_frozen {
            return Ok(());
        }
        let (home, state) = (self.home(variable), &mut self.states[variable]);
        let values = match home {
            Some(piece) => self.buckets.slot(piece)?,
            None => state.own.dense(&self.plan.variables[variable]),
        };
        write(values, std::mem::replace(&mut state.has_value, true));
        Ok(())
    }

    /// Adds `gradient` to a variable's gradient of this step.
    pub fn add(&mut self, variable: usize, gradient: &[f32]) -> Result<()> {
        self.check(variable, self.variable(variable, "a gradient")?.size(), gradient.len())?;
        self.write(variable, |sum, has_value| match has_value {
            true => add(sum, gradient),
            false => sum.copy_from_slice(gradient),
        })
    }

    /// Adds a gradient that is zero outside `rows`, which may repeat. `values` has them end to end.
    pub fn add_rows(&mut self, variable: usize, rows: &[usize], values: &[f32]) -> Result<()> {
        let found = self.check_rows(variable, rows, "a gradient")?;
        let (width, is_sparse) = (found.width(), found.is_sparse && !found.is_frozen);
        self.check(variable, rows.len().saturating_mul(width), values.len())?;
        if is_sparse {
            self.states[variable].own.add_rows(rows, values);
            self.states[variable].has_value = true;
            return Ok(());
        }
        let plan = self.plan.clone();
        self.write(variable, |sum, has_value| {
            plan.variables[variable].add_rows(sum, has_value, rows, values)
        })
    }

    /// Says that this rank has nothing more to add to a variable's gradient in this step, and
    /// starts the buckets that this completes. Errors show in [`finish`](Self::finish).
    pub fn ready(&mut self, variable: usize) {
        let Some(state) = self.states.get_mut(variable).filter(|state| !state.is_ready) else {
            return;
        };
        state.is_ready = true;
        let has_value = state.has_value;
        if let Some(piece) = self.home(variable) {
            return self.buckets.ready(piece, has_value.then_some(Source::InPlace));
        }
        let mut own =
            has_value.then(|| self.states[variable].own.take(&self.plan.variables[variable]));
        for (number, piece) in self.plan.pieces_of(variable) {
            let share = match piece.cut.is_whole {
                true => own.take(),
                false => own.as_ref().map(|own| piece.cut.share(own.view())),
            };
            match piece.serving() {
                Some(_) => self.outgoing.extend(share.map(|share| (number, share))),
                None => self.buckets.ready(number, share.map(Source::Apart)),
            }
        }
    }

    /// Whether anything has been written or marked in this step.
    pub(super) fn is_begun(&self) -> bool {
        self.states.iter().any(|state| state.has_value || state.is_ready)
    }

    /// How many of this step's buckets have been reduced so far. It does not block.
    pub fn finished_buckets(&mut self) -> usize {
        self.buckets.collect().unwrap_or(0)
    }

    /// Takes every variable as ready, and blocks until all are reduced. A rank that has no
    /// gradient for a variable counts as zeros.
    pub fn finish(&mut self) -> Result<()> {
        self.buckets.group.runtime().waiting().may_block()?;
        let plan = self.plan.clone();
        plan.order.iter().for_each(|&variable| self.ready(variable));
        if self.is_finished || !plan.has_collectives() {
            self.is_finished = true;
            return Ok(());
        }
        let used = Vec::from_iter(plan.order.iter().map(|&index| self.states[index].has_value));
        // It is queued behind the buckets, so they have all ended when it has.
        let used = self.buckets.call(|group| group.all_reduce(used, ReduceOp::Or)).wait();
        self.buckets.collect()?;
        for (&index, used) in plan.order.iter().zip(used?) {
            self.states[index].has_value = used;
        }
        self.is_finished = true;
        Ok(())
    }

    /// Fails the reduction on all ranks, with an error that gives `reason`.
    pub fn abort(&self, reason: impl fmt::Display) {
        self.buckets.group.abort(reason);
    }

    /// A piece's reduced gradient, if any rank had one.
    pub(super) fn result(&self, piece: usize) -> Option<GradientView<'_>> {
        let has_value = self.states[self.plan.pieces[piece].variable].has_value;
        self.buckets.result(piece).filter(|_| has_value && self.is_finished)
    }

    /// A variable's mean gradient, after [`finish`](Self::finish). It is `None` if no rank had
    /// one, and such a variable should be left as it is.
    pub fn get(&self, variable: usize) -> Option<&[f32]> {
        let state =
            self.states.get(variable).filter(|state| state.has_value && self.is_finished)?;
        if let Some(piece) = self.home(variable) {
            return Some(self.result(piece)?.values);
        }
        Some(state.assembled.get_or_init(|| {
            self.assemble(variable, self.plan.variables[variable].rows(), |row| row)
        }))
    }

    /// The same as the rows that any rank touched, ascending, and their values. Of a dense variable
    /// those are all rows.
    pub fn get_rows(&self, variable: usize) -> Option<(Vec<usize>, Vec<f32>)> {
        let mut rows = Vec::new();
        self.states.get(variable)?;
        for (number, piece) in self.plan.pieces_of(variable) {
            let touched = self
                .result(number)?
                .rows
                .map_or_else(|| (0..piece.cut.height).collect(), <[_]>::to_vec);
            rows.extend(touched.into_iter().map(|row| piece.cut.variable_row(row)));
        }
        rows.sort_unstable();
        rows.dedup();
        let values =
            self.assemble(variable, rows.len(), |row| rows.partition_point(|&it| it < row));
        Some((rows, values))
    }

    /// A matrix of `height` rows, with each row of the result at its `place`.
    fn assemble(&self, variable: usize, height: usize, place: impl Fn(usize) -> usize) -> Vec<f32> {
        let width = self.plan.variables[variable].width();
        let mut matrix = vec![0.0; height * width];
        for (number, piece) in self.plan.pieces_of(variable) {
            let Some(GradientView { rows, values }) = self.result(number) else { continue };
            for (index, values) in values.chunks(piece.cut.width.max(1)).enumerate() {
                let row = piece.cut.variable_row(rows.map_or(index, |rows| rows[index]));
                piece.cut.scatter_row(values, &mut matrix[place(row) * width..]);
            }
        }
        matrix
    }

    /// Finishes this step if that is still to do, so that all ranks end it alike, and starts a new
    /// one.
    pub fn clear(&mut self) -> Result<()> {
        self.finish()?;
        self.buckets.restart();
        self.states.fill_with(State::default);
        self.is_finished = false;
        Ok(())
    }
}

impl fmt::Debug for Gradients {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Gradients({} variables in {} buckets)",
            self.states.len(),
            self.buckets.all.len()
        )
    }
}
