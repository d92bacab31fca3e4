//! One rank's share of a model, as a front of a sharded store.

use std::fmt;
use std::ops::{Deref, Range};
use std::sync::Arc;

use super::ElementWise;
use crate::checkpoint::State;
use crate::params::{Compute, ParamStore, Unsharded, Update, Variable};
use crate::{Config, Error, Mesh, Result};

/// One rank's share of a model's parameters, gradients and optimizer state, as `[zero]` and
/// `[offload]` divide and place them.
///
/// In each step, get a variable's [`values`](Self::values) just before each use and drop them after
/// it, [`add`](Self::add) its gradient and mark it [`ready`](Self::ready), and take a
/// [`step`](Self::step). All ranks must have as many micro-batches, and at stage 3 must ask for the
/// same values in the same order. Calls name a variable by its index in the list given to
/// [`new`](Self::new).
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
    /// Takes the variables in the order in which the model uses them, and `zero`, `offload` and
    /// `optimizer` from `config`. `load` gives a range of a variable's first values, and is asked only
    /// for this rank's shard, by the first of the ranks that hold it. This is a collective, and it blocks.
    ///
    /// `ranks` is a [`Group`](crate::Group), or a [`Mesh`] if variables are [`sliced`](Variable::sliced). Then its
    /// data group shards each slice, and ranges are within the slice.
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

    /// Does as [`new`](Self::new) with an optimizer of your own. Of `[optimizer]`, only `clip_norm` is used.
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

    /// Has the update, and fused ops on it, run on `threads` threads.
    pub fn with_threads(mut self, threads: usize) -> Result<Self> {
        self.0.set_threads(threads).map(|()| self)
    }

    /// Its variables.
    pub fn variables(&self) -> &[Variable] {
        &self.0.variables
    }

    /// Its `zero.stage`.
    pub fn stage(&self) -> usize {
        self.0.stage.unwrap_or(0)
    }

    /// The store, for a call that may block.
    fn checked(&mut self) -> Result<&mut ParamStore> {
        self.0.check_health().map(|()| &mut self.0)
    }

    /// A variable's present weights, as precise as `zero.param_dtype` keeps them. At stage 3 this is a
    /// collective. It blocks until they are on the device.
    pub fn values(&mut self, variable: usize) -> Result<Gathered> {
        self.checked()?.unshard_to_host(variable).map(Gathered)
    }

    /// Does as [`values`](Self::values) for some rows, which may repeat, and gives them end to end.
    pub fn rows(&mut self, variable: usize, rows: &[usize]) -> Result<Vec<f32>> {
        self.checked()?.reducer().check_rows(variable, rows, "a gather")?;
        let values = self.values(variable)?;
        Ok(self.0.variables[variable].take_rows(&values, rows))
    }

    /// All of a variable's `f32` weights, which may be more precise than its [`values`](Self::values).
    /// They are outside the device's budget. This is a collective for between steps, and it blocks with
    /// no deadline, since one rank may be writing the last result to a slow disk.
    pub fn master_weights(&mut self, variable: usize) -> Result<Vec<f32>> {
        self.checked()?.master_weights(variable)
    }

    /// See [`Gradients::write`](crate::sync::Gradients::write).
    pub fn write(&mut self, variable: usize, write: impl FnOnce(&mut [f32], bool)) -> Result<()> {
        self.checked()?.with_reducer(|it| it.write_slice(variable, write))
    }

    /// Adds `gradient` to a variable's gradient of this micro-batch.
    pub fn add(&mut self, variable: usize, gradient: &[f32]) -> Result<()> {
        self.checked()?.with_reducer(|it| it.add_slice(variable, gradient))
    }

    /// Adds a gradient that is zero outside `rows`, which may repeat. It is reduced as a dense one.
    pub fn add_rows(&mut self, variable: usize, rows: &[usize], values: &[f32]) -> Result<()> {
        self.checked()?.with_reducer(|it| it.add_row_slices(variable, rows, values))
    }

    /// Says that this rank has nothing more to add to a variable's gradient: from stage 2 in this
    /// micro-batch, and otherwise in this step. Gradients are reduced from the model's end, each once it
    /// and those behind it are ready, and leave the device then. At stage 3, all ranks must mark the
    /// variables that are gathered at the same points, whether they have a gradient or not.
    pub fn ready(&mut self, variable: usize) -> Result<()> {
        self.checked()?.reducer().variable(variable, "a gradient")?;
        self.0.grad_ready(variable)
    }

    /// Ends a micro-batch that is not the step's last. From stage 2, this is a collective.
    pub fn next_micro_batch(&mut self) -> Result<()> {
        self.checked()?.next_micro_batch()
    }

    /// Adds the summed loss of `count` examples to this step's, for [`Update::loss`].
    pub fn add_loss(&mut self, sum: f64, count: f64) {
        self.0.add_loss(sum, count);
    }

    /// Ends a step's last micro-batch, clips the ranks' mean gradient by its norm, and updates the
    /// variables at the rate `lr`. This is a collective, and it blocks.
    ///
    /// If that norm is not finite, no rank updates anything. A rank with no gradient for a variable
    /// counts as zeros, and a variable that no rank used stays as it is.
    pub fn step(&mut self, lr: f64) -> Result<Update> {
        self.0.step(lr)
    }

    /// Fails it on all ranks, with an error that gives `reason`.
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

/// A variable's weights for one use. Dropping them frees their room on the device.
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
