//! One worker's copy of a model, as a front of a replicated store.

use std::fmt;

use rankwise_engine::error;

use super::{Residuals, Strategy, Update, Variable};
use crate::checkpoint::State;
use crate::config::OptimizerConfig;
use crate::params::{Compute, ParamStore};
use crate::{Error, Group, Mesh, Result};

/// One worker's copy of a model's variables, trained by a [`Strategy`]. Its rank also serves what
/// the strategy places there.
///
/// In each step, read the [`values`](Self::values) or some [`rows`](Self::rows),
/// [`add`](Self::add) the gradients, and take a [`step`](Self::step). At the end,
/// [`leave`](Self::leave): a replica that is only dropped counts as a lost worker and stops serving.
/// Calls name a variable by its index in the list that was given to [`new`](Self::new).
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
    /// Takes each variable with its first values, in the order in which the model uses them. All
    /// start from the values of rank 0, and the other ranks may pass none. This is a collective, and
    /// it blocks. It fails on all ranks unless their variables, strategies and optimizers agree.
    ///
    /// `ranks` is a [`Group`], or a [`Mesh`] if variables are [`sliced`](Variable::sliced). Then the
    /// strategy's ranks are those of its data group, and must keep in lockstep.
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

    /// Has this rank's own updates, and fused ops on it, run on `threads` threads.
    pub fn with_threads(mut self, threads: usize) -> Result<Self> {
        self.0.set_threads(threads).map(|()| self)
    }

    /// Its variables.
    pub fn variables(&self) -> &[Variable] {
        &self.0.variables
    }

    /// A variable's present values. A sparse one that a server holds is pulled for this, which blocks.
    pub fn values(&self, variable: usize) -> Result<&[f32]> {
        self.0.host_values(variable)
    }

    /// The present values of some rows, which may repeat, end to end. Of a sparse variable that a
    /// server holds, only these are pulled, which blocks.
    pub fn rows(&self, variable: usize, rows: &[usize]) -> Result<Vec<f32>> {
        self.0.host_rows(variable, rows)
    }

    /// See [`Gradients::write`](super::Gradients::write).
    pub fn write(&mut self, variable: usize, write: impl FnOnce(&mut [f32], bool)) -> Result<()> {
        self.0.with_reducer(|it| it.write_slice(variable, write))
    }

    /// Adds `gradient` to a variable's gradient of this step.
    pub fn add(&mut self, variable: usize, gradient: &[f32]) -> Result<()> {
        self.0.with_reducer(|it| it.add_slice(variable, gradient))
    }

    /// Adds a gradient that is zero outside `rows`, which may repeat. `values` has them end to end.
    pub fn add_rows(&mut self, variable: usize, rows: &[usize], values: &[f32]) -> Result<()> {
        self.0.with_reducer(|it| it.add_row_slices(variable, rows, values))
    }

    /// Adds the summed loss of `count` examples to this step's, for [`Update::loss`].
    pub fn add_loss(&mut self, sum: f64, count: f64) {
        self.0.add_loss(sum, count);
    }

    /// Says that this rank has nothing more to add to a variable's gradient in this step, so that it
    /// can travel while the backward pass goes on. Errors show in [`step`](Self::step).
    pub fn ready(&mut self, variable: usize) {
        let _ = self.0.grad_ready(variable);
    }

    /// See [`Gradients::finished_buckets`](super::Gradients::finished_buckets).
    pub fn finished_buckets(&mut self) -> usize {
        self.0.with_reducer(|it| Ok(it.finished_buckets())).unwrap_or(0)
    }

    /// Takes every variable as ready, and blocks until the all-reduces have ended.
    /// [`step`](Self::step) does so itself.
    pub fn finish_gradients(&mut self) -> Result<()> {
        self.0.finish_gradients()
    }

    /// The sum of all ranks' gradients for a variable that is all-reduced, between
    /// [`finish_gradients`](Self::finish_gradients) and the step, if any rank had one.
    pub fn gradient_sum(&self, variable: usize) -> Option<&[f32]> {
        let reducer = self.0.reducer();
        reducer.variable(variable, "a gradient").ok()?;
        reducer
            .plan
            .pieces_of(variable)
            .all(|(_, piece)| piece.serving().is_none())
            .then(|| reducer.get(variable))?
    }

    /// Ends a step: it clips the gradients, updates the variables at the rate `lr`, and clears the
    /// gradients. It blocks for as long as the strategy has this worker wait for the others.
    ///
    /// A worker with no gradient for a variable counts as zeros, and a variable that no worker used
    /// stays as it is. Workers that share an update must give the same rate.
    pub fn step(&mut self, lr: f64) -> Result<Update> {
        self.0.step(lr)
    }

    /// Takes no more steps, and blocks until all workers have left. Meanwhile its rank serves, and
    /// the others' means leave it out. Afterwards every replica has the final values.
    pub fn leave(&mut self) -> Result<()> {
        self.leave_keeping(&Vec::from_iter(0..self.0.variables.len()))
    }

    /// Does as [`leave`](Self::leave), but of the sparse variables on servers, which may be large, it pulls
    /// only these.
    pub fn leave_keeping(&mut self, variables: &[usize]) -> Result<()> {
        self.0.leave(variables)
    }

    /// See [`Gradients::residuals`](super::Gradients::residuals).
    pub fn residuals(&self, variable: usize) -> Option<Residuals> {
        self.0.reducer().residuals(variable)
    }

    /// See [`Gradients::set_residuals`](super::Gradients::set_residuals).
    pub fn set_residuals(&mut self, variable: usize, residuals: &Residuals) -> Result<()> {
        self.0.set_residuals(variable, residuals)
    }

    /// The ranks of the job that the others have gone on without, each with the cause.
    pub fn lost_workers(&self) -> &[(usize, Error)] {
        self.0.lost_workers()
    }

    /// Gives up as a worker. The others get an error that gives `reason`, unless they are
    /// asynchronous: then they go on, and this rank serves them until its replica is dropped.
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
