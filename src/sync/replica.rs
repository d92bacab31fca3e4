//! One worker's copy of a model, as a front of a replicated store.

use std::fmt;

use rankwise_engine::error;

use super::{Residuals, Strategy, Update, Variable};
use crate::checkpoint::State;
use crate::config::OptimizerConfig;
use crate::params::{Compute, ParamStore};
use crate::{Error, Group, Mesh, Result};

/// One data-parallel worker's copy of a model's variables, with their optimizer, synchronized as a [`Strategy`] says.
/// If the strategy places variables on this rank, the replica also runs their parameter server.
///
/// In each step, read the [`values`](Self::values) or some [`rows`](Self::rows), [`add`](Self::add) the gradients, and
/// take a [`step`](Self::step). At the end, call [`leave`](Self::leave): a replica that is dropped without it counts as
/// a lost worker, and its parameter server stops. Calls identify a variable by its index in the list that was given to
/// [`new`](Self::new).
///
/// ```
/// use rankwise::config::{OptimizerConfig, OptimizerKind};
/// use rankwise::sync::{PSSynchronizer, Replica, Strategy, Variable};
///
/// let mut sgd = OptimizerConfig::default();
/// sgd.kind = OptimizerKind::Sgd;
/// let strategy = Strategy::uniform(PSSynchronizer::on_rank(0));
/// rankwise::run(&rankwise::Config::with_ranks(2), |session| {
///     let variables = [(Variable::dense("bias", [1]), vec![1.0])];
///     let mut replica = Replica::new(session.world(), variables, &strategy, &sgd)?;
///     replica.add(0, &[session.rank() as f32])?;
///     replica.step(0.5)?;
///     assert_eq!(replica.values(0)?, [0.75]); // The mean gradient was 0.5.
///     replica.leave()
/// })?;
/// # Ok::<_, rankwise::Error>(())
/// ```
pub struct Replica(pub(crate) ParamStore);

impl Replica {
    /// Creates a replica from each variable and its initial values, listed in the order in which the forward pass uses
    /// them. All ranks start from rank 0's values, so the others may pass empty vectors. This is a blocking collective,
    /// and it fails on all ranks unless their variables, strategies and optimizers agree.
    ///
    /// `ranks` is a [`Group`], or a [`Mesh`] if variables are [`sliced`](Variable::sliced). With a mesh, the strategy's
    /// ranks are those of its [`data_and_context`](Mesh::data_and_context) group. Under tensor or context parallelism,
    /// parameter servers must be synchronous, with no staleness.
    pub fn new(
        ranks: impl Into<Mesh>,
        variables: impl IntoIterator<Item = (Variable, Vec<f32>)>,
        strategy: &Strategy,
        optimizer: &OptimizerConfig,
    ) -> Result<Self> {
        let (variables, mut values): (Vec<_>, Vec<_>) = variables.into_iter().unzip();
        let store = ParamStore::replicated(
            ranks.into(),
            &variables,
            strategy,
            optimizer,
            Compute::on_host(1)?,
        )?;
        store.or_fail(check_values(store.group(), &variables, &values))?;
        if store.group().rank() > 0 {
            values.clear();
        }
        store.load(|index, _| Ok(std::mem::take(&mut values[index]))).map(Self)
    }

    /// Sets the number of CPU threads for this worker's optimizer updates, and for the fused ops that use this replica.
    /// The default is 1.
    pub fn with_threads(mut self, threads: usize) -> Result<Self> {
        self.0.set_threads(threads).map(|()| self)
    }

    /// Returns the variables, in the order in which they were given to [`new`](Self::new).
    pub fn variables(&self) -> &[Variable] {
        &self.0.variables
    }

    /// Returns a variable's current values. For a sparse variable on a parameter server, this blocks while it fetches
    /// the whole variable.
    pub fn values(&self, variable: usize) -> Result<&[f32]> {
        self.0.host_values(variable)
    }

    /// Returns the current values of the given `rows` of a variable, one row after another. A row may be listed more
    /// than once. For a sparse variable on a parameter server, this blocks while it fetches only those rows.
    pub fn rows(&self, variable: usize, rows: &[usize]) -> Result<Vec<f32>> {
        self.0.host_rows(variable, rows)
    }

    /// Calls `write` on a variable's gradient buffer, so that the gradient can be computed in place. See
    /// [`Gradients::write`](super::Gradients::write) for what `write` must do.
    pub fn write(&mut self, variable: usize, write: impl FnOnce(&mut [f32], bool)) -> Result<()> {
        self.0.with_reducer(|it| it.write_slice(variable, write))
    }

    /// Adds `gradient` to a variable's gradient for the current step.
    pub fn add(&mut self, variable: usize, gradient: &[f32]) -> Result<()> {
        self.0.with_reducer(|it| it.add_slice(variable, gradient))
    }

    /// Adds a sparse gradient, which is zero outside `rows`, to a variable's gradient. `values` holds those rows one
    /// after another, and a row may be listed more than once.
    pub fn add_rows(&mut self, variable: usize, rows: &[usize], values: &[f32]) -> Result<()> {
        self.0.with_reducer(|it| it.add_row_slices(variable, rows, values))
    }

    /// Adds the summed loss of `count` examples to the current step's. The step reports the mean as [`Update::loss`].
    pub fn add_loss(&mut self, sum: f64, count: f64) {
        self.0.add_loss(sum, count);
    }

    /// Marks a variable's gradient as complete on this rank for the current step, so that it can be sent while the
    /// backward pass goes on. Errors are reported by [`step`](Self::step).
    pub fn ready(&mut self, variable: usize) {
        let _ = self.0.grad_ready(variable);
    }

    /// Returns how many of the current step's gradient buckets have been reduced so far. It does not block.
    pub fn finished_buckets(&mut self) -> usize {
        self.0.with_reducer(|it| Ok(it.finished_buckets())).unwrap_or(0)
    }

    /// Marks every variable as ready, and blocks until the all-reduces have ended. [`step`](Self::step) does this
    /// itself, so call it only to wait separately or to read a [`gradient_sum`](Self::gradient_sum).
    pub fn finish_gradients(&mut self) -> Result<()> {
        self.0.finish_gradients()
    }

    /// Returns the sum, not the mean, of all ranks' gradients for a variable. Call it between
    /// [`finish_gradients`](Self::finish_gradients) and [`step`](Self::step). It is `None` if no rank had a gradient,
    /// or if any part of the variable is on a parameter server.
    pub fn gradient_sum(&self, variable: usize) -> Option<&[f32]> {
        let reducer = self.0.reducer();
        reducer.variable(variable, "a gradient").ok()?;
        reducer
            .plan
            .pieces_of(variable)
            .all(|(_, piece)| piece.serving().is_none())
            .then(|| reducer.get(variable))?
    }

    /// Clips the gradients, updates the variables with the learning rate `lr`, and clears the gradients. It blocks for
    /// as long as the strategy makes this worker wait for the others.
    ///
    /// A worker with no gradient for a variable contributes zeros, and a variable that no worker used is not updated.
    /// Workers whose gradients are averaged into one update must give the same learning rate.
    pub fn step(&mut self, lr: f64) -> Result<Update> {
        self.0.step(lr)
    }

    /// Ends this worker's training and blocks until all workers have left, like DDP's `join`. Meanwhile this rank's
    /// parameter server keeps running, and gradients are averaged over the remaining workers. Afterwards every replica
    /// has the final values.
    ///
    /// It fails if gradients have been added since the last step.
    pub fn leave(&mut self) -> Result<()> {
        self.leave_keeping(&Vec::from_iter(0..self.0.variables.len()))
    }

    /// Like [`leave`](Self::leave), but of the sparse variables on parameter servers, which may be large, it fetches
    /// the final values of only those listed in `variables`.
    pub fn leave_keeping(&mut self, variables: &[usize]) -> Result<()> {
        self.0.leave(variables)
    }

    /// Returns this rank's error-feedback residuals for a variable, or `None` if it uses no error feedback. See
    /// [`Gradients::residuals`](super::Gradients::residuals).
    pub fn residuals(&self, variable: usize) -> Option<Residuals> {
        self.0.reducer().residuals(variable)
    }

    /// Restores this rank's error-feedback residuals for a variable. See
    /// [`Gradients::set_residuals`](super::Gradients::set_residuals).
    pub fn set_residuals(&mut self, variable: usize, residuals: &Residuals) -> Result<()> {
        self.0.set_residuals(variable, residuals)
    }

    /// Returns the global rank of each lost worker that training has continued without, with the cause. Training
    /// survives a lost worker only if all variables are on asynchronous parameter servers.
    pub fn lost_workers(&self) -> &[(usize, Error)] {
        self.0.lost_workers()
    }

    /// Stops this worker, and gives the other workers an error with `reason`. Asynchronous workers go on instead, and
    /// this rank's parameter server serves them until this replica is dropped.
    pub fn abort(&self, reason: impl fmt::Display) {
        self.0.abort(reason);
    }
}

fn check_values(group: &Group, variables: &[Variable], values: &[Vec<f32>]) -> Result<()> {
    let is_wrong = |(variable, values): &(&Variable, &Vec<f32>)| {
        values.len() != variable.size() && (group.rank() == 0 || !values.is_empty())
    };
    let Some((Variable { name, shape, .. }, values)) = variables.iter().zip(values).find(is_wrong)
    else {
        return Ok(());
    };
    let problem = format!("{name:?} has {} values for the shape {shape:?}", values.len());
    Err(error::refused(group.job_rank(), "the first values", problem))
}

impl<'a> From<&'a mut Replica> for State<'a> {
    fn from(replica: &'a mut Replica) -> Self {
        Self(&mut replica.0)
    }
}

impl fmt::Debug for Replica {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Replica({} variables, {} steps)", self.0.variables.len(), self.0.steps())
    }
}
