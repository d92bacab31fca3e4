//! The reduction of gradients alone, for a user's own optimizer.

use std::fmt;

use rankwise_engine::error;

use super::{Residuals, Strategy, Variable};
use crate::group::agreement::private_group;
use crate::params::agreement::common_plan;
use crate::params::{Compute, Reducer};
use crate::{Group, Result};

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
pub struct Gradients(pub(crate) Reducer);

impl Gradients {
    /// Sets up the gradients of `variables`, for a strategy that has no parameter server. This is a
    /// collective, and it blocks. Later calls name a variable by its index in this list.
    ///
    /// Ranks are matched by name. Rank 0 should list the variables in the order in which the model
    /// uses them, so that gradients become ready in the reverse.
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

    /// Lets `write` store a variable's gradient with no copy. The flag says whether the slice
    /// already holds a gradient of this step to add to; if not, `write` must set every element.
    /// For a frozen variable it is not called.
    pub fn write(&mut self, variable: usize, write: impl FnOnce(&mut [f32], bool)) -> Result<()> {
        self.0.write_slice(variable, write)
    }

    /// Adds `gradient` to a variable's gradient of this step.
    pub fn add(&mut self, variable: usize, gradient: &[f32]) -> Result<()> {
        self.0.add_slice(variable, gradient)
    }

    /// Adds a gradient that is zero outside `rows`, which may repeat. `values` has them end to end.
    pub fn add_rows(&mut self, variable: usize, rows: &[usize], values: &[f32]) -> Result<()> {
        self.0.add_row_slices(variable, rows, values)
    }

    /// Says that this rank has nothing more to add to a variable's gradient in this step, and
    /// starts the buckets that this completes. Errors show in [`finish`](Self::finish).
    pub fn ready(&mut self, variable: usize) {
        let _ = self.0.ready(variable);
    }

    /// How many of this step's buckets have been reduced so far. It does not block.
    pub fn finished_buckets(&mut self) -> usize {
        self.0.finished_buckets()
    }

    /// Takes every variable as ready, and blocks until all are reduced. A rank that has no
    /// gradient for a variable counts as zeros.
    pub fn finish(&mut self) -> Result<()> {
        self.0.finish()
    }

    /// Fails the reduction on all ranks, with an error that gives `reason`.
    pub fn abort(&self, reason: impl fmt::Display) {
        self.0.group().abort(reason);
    }

    /// A variable's mean gradient, after [`finish`](Self::finish). It is `None` if no rank had
    /// one, and such a variable should be left as it is.
    pub fn get(&self, variable: usize) -> Option<&[f32]> {
        self.0.get(variable)
    }

    /// A variable's mean gradient as the rows that any rank touched, ascending, and their values. Of a
    /// dense variable those are all rows.
    pub fn get_rows(&self, variable: usize) -> Option<(Vec<usize>, Vec<f32>)> {
        self.0.get_rows(variable)
    }

    /// Finishes this step if that is still to do, so that all ranks end it alike, and starts a new
    /// one.
    pub fn clear(&mut self) -> Result<()> {
        self.0.clear()
    }

    /// This rank's residuals for a variable, between steps. It is `None` if no part of the variable
    /// has error feedback.
    pub fn residuals(&self, variable: usize) -> Option<Residuals> {
        self.0.residuals(variable)
    }

    /// Replaces this rank's residuals for a variable, between steps. With the same ranks and
    /// strategy, later steps give the same bits. With others nothing is lost, as long as the new
    /// ranks' residuals add up to the old ranks'.
    pub fn set_residuals(&mut self, variable: usize, residuals: &Residuals) -> Result<()> {
        self.0.set_residuals(variable, residuals)
    }
}

impl fmt::Debug for Gradients {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Gradients({:?})", self.0)
    }
}
