//! The reduction of gradients alone, for a user's own optimizer.

use std::fmt;

use rankwise_engine::error;

use super::{Residuals, Strategy, Variable};
use crate::group::agreement::private_group;
use crate::params::agreement::common_plan;
use crate::params::{Compute, Reducer};
use crate::{Group, Result};

/// Averages gradients over the ranks for an optimizer of your own, like DDP's reducer. Gradients are all-reduced in
/// buckets, which can start while the backward pass still runs.
///
/// In each step, [`add`](Self::add) each gradient and mark it [`ready`](Self::ready), then call
/// [`finish`](Self::finish), [`get`](Self::get) the results, and [`clear`](Self::clear) them. Buckets start in one
/// fixed order, so ranks may produce their gradients in any order, or have none for some variables.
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
pub struct Gradients(pub(crate) Reducer);

impl Gradients {
    /// Sets up the gradient buckets for `variables`, which later calls identify by their index in this list. This is a
    /// blocking collective. It fails if `strategy` uses a parameter server.
    ///
    /// The ranks' variables are matched by name. Rank 0 should list them in the order in which the forward pass uses
    /// them, since the buckets start from the end of its list.
    pub fn new(group: &Group, variables: &[Variable], strategy: &Strategy) -> Result<Self> {
        Self::on(group, variables, strategy, Compute::on_host(1)?)
    }

    /// Does as [`new`](Self::new) with the buckets on the device of `compute`.
    pub(crate) fn on(
        group: &Group,
        variables: &[Variable],
        strategy: &Strategy,
        compute: Compute,
    ) -> Result<Self> {
        let group = private_group(group, "gradients")?;
        let plan = common_plan(&group, strategy, variables, Ok(String::new()))?;
        if let Some(piece) = plan.pieces.iter().find(|piece| piece.serving().is_some()) {
            let problem = "a parameter server runs the optimizer itself, so it needs a `Replica`";
            return Err(error::variable(&variables[piece.variable].name, problem));
        }
        Reducer::averaging(group, plan, compute).map(Self)
    }

    /// Calls `write` on a variable's gradient buffer, so that the gradient can be computed in place. If the `bool` is
    /// true, the buffer already holds a gradient of this step, which `write` must add to. Otherwise `write` must set
    /// every element. It is not called for a frozen variable.
    pub fn write(&mut self, variable: usize, write: impl FnOnce(&mut [f32], bool)) -> Result<()> {
        self.0.write_slice(variable, write)
    }

    /// Adds `gradient` to a variable's gradient for the current step.
    pub fn add(&mut self, variable: usize, gradient: &[f32]) -> Result<()> {
        self.0.add_slice(variable, gradient)
    }

    /// Adds a sparse gradient, which is zero outside `rows`, to a variable's gradient. `values` holds those rows one
    /// after another, and a row may be listed more than once.
    pub fn add_rows(&mut self, variable: usize, rows: &[usize], values: &[f32]) -> Result<()> {
        self.0.add_row_slices(variable, rows, values)
    }

    /// Marks a variable's gradient as complete on this rank for the current step, and starts the all-reduce of any
    /// bucket that can now start. Errors are reported by [`finish`](Self::finish).
    pub fn ready(&mut self, variable: usize) {
        let _ = self.0.ready(variable);
    }

    /// Returns how many of the current step's buckets have been reduced so far. It does not block.
    pub fn finished_buckets(&mut self) -> usize {
        self.0.finished_buckets()
    }

    /// Marks every variable as ready, and blocks until all gradients are averaged. A rank that has no gradient for a
    /// variable contributes zeros.
    pub fn finish(&mut self) -> Result<()> {
        self.0.finish()
    }

    /// Fails the reduction on all ranks, with an error that gives `reason`.
    pub fn abort(&self, reason: impl fmt::Display) {
        self.0.group().abort(reason);
    }

    /// Returns a variable's mean gradient, after [`finish`](Self::finish). It is `None` if no rank had a gradient for
    /// the variable, which the optimizer should then skip.
    pub fn get(&self, variable: usize) -> Option<&[f32]> {
        self.0.get(variable)
    }

    /// Like [`get`](Self::get), but returns the mean gradient in sparse form: the rows that any rank touched, in
    /// ascending order, and their values. For a dense variable it returns all rows.
    pub fn get_rows(&self, variable: usize) -> Option<(Vec<usize>, Vec<f32>)> {
        self.0.get_rows(variable)
    }

    /// Clears the gradients and starts the next step. It first calls [`finish`](Self::finish) if that is still to do,
    /// so that all ranks make the same collectives.
    pub fn clear(&mut self) -> Result<()> {
        self.0.clear()
    }

    /// Returns this rank's error-feedback residuals for a variable, which are what gradient compression has rounded
    /// away and not yet sent. Call it between steps. It is `None` if no part of the variable uses error feedback.
    pub fn residuals(&self, variable: usize) -> Option<Residuals> {
        self.0.residuals(variable)
    }

    /// Restores this rank's error-feedback [`residuals`](Self::residuals) for a variable. Call it between steps.
    ///
    /// With the same ranks and strategy as when they were saved, later steps are bit-for-bit the same. Otherwise
    /// nothing is lost as long as the new ranks' residuals have the same sum as the old ranks'.
    pub fn set_residuals(&mut self, variable: usize, residuals: &Residuals) -> Result<()> {
        self.0.set_residuals(variable, residuals)
    }
}

impl fmt::Debug for Gradients {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Gradients({:?})", self.0)
    }
}
