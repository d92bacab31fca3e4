//! One rank's share of a model, as a front of a sharded store.

use std::fmt;
use std::ops::{Deref, Range};
use std::sync::Arc;

use super::ElementWise;
use crate::checkpoint::State;
use crate::params::{Compute, ParamStore, Unsharded, Update, Variable};
use crate::{Config, Error, Mesh, Result};

/// One rank's shard of a model's parameters, gradients and optimizer state, as in ZeRO or FSDP. The `[zero]` settings
/// choose what is sharded, and the `[offload]` settings choose where it is kept.
///
/// In each step, get a variable's (parameter tensor's) [`values`](Self::values) just before each use, and drop them
/// afterwards. Then [`add`](Self::add) its gradient and mark it [`ready`](Self::ready), and end with
/// [`step`](Self::step). Methods identify a variable by its index in the list given to [`new`](Self::new).
///
/// All ranks must run the same number of micro-batches. At stage 3 they must also ask for the same values in the same
/// order.
///
/// ```
/// use rankwise::{Config, Error, config::OptimizerKind, sync::Variable, zero::Sharded};
///
/// let mut config = Config::with_ranks(2);
/// (config.zero.stage, config.optimizer.kind) = (3, OptimizerKind::Sgd);
/// rankwise::run(&config, |session| {
///     let variables = [Variable::dense("bias", [4])];
///     let ones = |_, range: std::ops::Range<usize>| Ok::<_, Error>(vec![1.0; range.len()]);
///     let mut model = Sharded::new(session.world(), &variables, &config, ones)?;
///     model.add(0, &[0.5, 0.0, 0.0, -0.5])?;
///     model.ready(0)?;
///     model.step(0.5)?;
///     assert_eq!(model.values(0)?[..], [0.75, 1.0, 1.0, 1.25]);
///     Ok::<_, Error>(())
/// })?;
/// # Ok::<_, rankwise::Error>(())
/// ```
pub struct Sharded(pub(crate) ParamStore);

impl Sharded {
    /// Shards `variables` across `ranks`, with the `zero`, `offload` and `optimizer` sections of `config`. List the
    /// variables in the order in which the model uses them. This is a blocking collective.
    ///
    /// `load(index, range)` returns that range of a variable's flattened initial weights. It is called only for this
    /// rank's shard, and if several ranks hold that shard, only on the first of them.
    ///
    /// `ranks` is a [`Group`](crate::Group), or a [`Mesh`] if variables are [`sliced`](Variable::sliced) for tensor
    /// parallelism. Each slice is then sharded across the mesh's data-parallel group, and `range` is within the slice.
    pub fn new<E: From<Error> + fmt::Display>(
        ranks: impl Into<Mesh>,
        variables: &[Variable],
        config: &Config,
        load: impl FnMut(usize, Range<usize>) -> Result<Vec<f32>, E>,
    ) -> Result<Self, E> {
        ParamStore::sharded(ranks.into(), variables, config, None, Compute::on_host(1)?)?
            .load(load)
            .map(Self)
    }

    /// Like [`new`](Self::new), but updates the weights with your own optimizer. Of the `[optimizer]` settings, only
    /// `clip_norm` is used.
    pub fn with_optimizer<E: From<Error> + fmt::Display>(
        ranks: impl Into<Mesh>,
        variables: &[Variable],
        config: &Config,
        optimizer: Arc<dyn ElementWise>,
        load: impl FnMut(usize, Range<usize>) -> Result<Vec<f32>, E>,
    ) -> Result<Self, E> {
        ParamStore::sharded(ranks.into(), variables, config, Some(optimizer), Compute::on_host(1)?)?
            .load(load)
            .map(Self)
    }

    /// Sets the number of CPU threads for the optimizer's update and for fused ops on this model. The default is 1.
    pub fn with_threads(mut self, threads: usize) -> Result<Self> {
        self.0.set_threads(threads).map(|()| self)
    }

    /// Returns the variables, in the order in which they were given to [`new`](Self::new).
    pub fn variables(&self) -> &[Variable] {
        &self.0.variables
    }

    /// Returns the ZeRO stage, from 0 to 3, that `zero.stage` chose.
    pub fn stage(&self) -> usize {
        self.0.stage.unwrap_or(0)
    }

    /// The store, for a call that may block.
    fn checked(&mut self) -> Result<&mut ParamStore> {
        self.0.check_health().map(|()| &mut self.0)
    }

    /// Returns a variable's current weights, rounded to the precision of `zero.param_dtype`, and blocks until they are
    /// on the device. At stage 3 this is a collective, which all-gathers the shards.
    pub fn values(&mut self, variable: usize) -> Result<Gathered> {
        self.checked()?.unshard_to_host(variable).map(Gathered)
    }

    /// Like [`values`](Self::values), but returns only the given rows (indices of the first axis), concatenated. Rows
    /// may repeat. The whole variable is still gathered.
    pub fn rows(&mut self, variable: usize, rows: &[usize]) -> Result<Vec<f32>> {
        self.checked()?.reducer().check_rows(variable, rows, "a gather")?;
        let values = self.values(variable)?;
        Ok(self.0.variables[variable].take_rows(&values, rows))
    }

    /// Returns all of a variable's `f32` master weights, which may be more precise than its [`values`](Self::values).
    /// The result does not count toward `offload.device_budget`.
    ///
    /// Call this collective between steps. It blocks with no timeout, since one rank may be writing the previous result
    /// to a slow disk.
    pub fn master_weights(&mut self, variable: usize) -> Result<Vec<f32>> {
        self.checked()?.master_weights(variable)
    }

    /// Lets the closure `write` store a variable's gradient in place, with no copy. Its flag says whether the slice
    /// already holds a gradient to add to; if not, it must set every element. It is not called for a frozen variable.
    pub fn write(&mut self, variable: usize, write: impl FnOnce(&mut [f32], bool)) -> Result<()> {
        self.checked()?.with_reducer(|it| it.write_slice(variable, write))
    }

    /// Adds `gradient` to a variable's gradient for the current micro-batch.
    pub fn add(&mut self, variable: usize, gradient: &[f32]) -> Result<()> {
        self.checked()?.with_reducer(|it| it.add_slice(variable, gradient))
    }

    /// Adds a gradient that is zero outside `rows`, such as an embedding's. `values` holds those rows concatenated, and
    /// rows may repeat. The gradient is still reduced as a dense one.
    pub fn add_rows(&mut self, variable: usize, rows: &[usize], values: &[f32]) -> Result<()> {
        self.checked()?.with_reducer(|it| it.add_row_slices(variable, rows, values))
    }

    /// Marks a variable's gradient as complete on this rank: for the current micro-batch at stages 2 and 3, and for the
    /// whole step at stages 0 and 1.
    ///
    /// Gradients are reduced from the last variable to the first. Each is reduced, and its full-size buffer released,
    /// once it and all later variables are ready. At stage 3, all ranks must mark the sharded variables at the same
    /// points, whether or not they have a gradient for them.
    pub fn ready(&mut self, variable: usize) -> Result<()> {
        self.checked()?.reducer().variable(variable, "a gradient")?;
        self.0.grad_ready(variable)
    }

    /// Ends a micro-batch that is not the step's last, for gradient accumulation. At stages 2 and 3 this is a
    /// collective.
    pub fn next_micro_batch(&mut self) -> Result<()> {
        self.checked()?.next_micro_batch()
    }

    /// Records `sum`, the summed loss of `count` examples, for this step. The mean over all ranks is reported in
    /// [`Update::loss`].
    pub fn add_loss(&mut self, sum: f64, count: f64) {
        self.0.add_loss(sum, count);
    }

    /// Ends the step's last micro-batch, averages the gradients over the ranks, clips them to `optimizer.clip_norm` if
    /// that is set, and runs the optimizer with the learning rate `lr`. This is a blocking collective.
    ///
    /// If the gradient's norm is not finite, no rank updates anything. A rank with no gradient for a variable
    /// contributes zeros, and a variable that no rank used is not updated.
    pub fn step(&mut self, lr: f64) -> Result<Update> {
        self.0.step(lr)
    }

    /// Fails this model on all its ranks, whose calls then return an error that gives `reason`.
    pub fn abort(&self, reason: impl fmt::Display) {
        self.0.abort(reason);
    }
}

impl<'a> From<&'a mut Sharded> for State<'a> {
    fn from(sharded: &'a mut Sharded) -> Self {
        Self(&mut sharded.0)
    }
}

impl fmt::Debug for Sharded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Sharded({} variables at stage {})", self.0.variables.len(), self.stage())
    }
}

/// A variable's full weights, as [`Sharded::values`] returns them. They dereference to `[f32]`. Drop them after each
/// use to free the device memory that they were gathered into.
#[derive(Clone)]
pub struct Gathered(Unsharded);

impl Deref for Gathered {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        self.0.as_slice()
    }
}

impl AsRef<[f32]> for Gathered {
    fn as_ref(&self) -> &[f32] {
        self
    }
}

impl fmt::Debug for Gathered {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self[..].fmt(f)
    }
}
