//! Training by any strategy, for a user's own candle model.

use candle_core::backprop::GradStore;
use candle_core::{Tensor, Var};
use candle_nn::VarMap;
use rankwise_engine::error;

use super::Result;
use super::data_parallel::{fits_f32, shaped_like, to_host};
use super::parallel::Shards;
use crate::config::OptimizerConfig;
use crate::sync::{Replica, Strategy, Update, Variable};
use crate::{Group, Mesh};

pub(super) fn by_name(variables: &VarMap) -> Vec<(String, Var)> {
    let map = variables.data().lock().unwrap_or_else(std::sync::PoisonError::into_inner).clone();
    let mut named = Vec::from_iter(map);
    named.sort_by(|(one, _), (other, _)| one.cmp(other));
    named
}

/// Lists a model's variables sorted by name, for building a [`Strategy`]. The variables named in `sparse` are marked as
/// sparse.
///
/// It fails if `sparse` has an unknown name, or if a variable is not `f32`, `f16` or `bf16`.
pub fn variables(variables: &VarMap, sparse: &[&str]) -> Result<Vec<Variable>> {
    let named = by_name(variables);
    if let Some(unknown) =
        sparse.iter().find(|sparse| named.iter().all(|(name, _)| name != *sparse))
    {
        return Err(error::variable(unknown, "the model has no such variable").into());
    }
    let describe = |(name, variable): (String, Var)| match fits_f32(&variable) {
        true if sparse.contains(&name.as_str()) => Ok(Variable::sparse(name, variable.dims())),
        true => Ok(Variable::dense(name, variable.dims())),
        false => {
            Err(error::variable(&name, "only f32, f16 and bf16 can be trained this way").into())
        }
    };
    named.into_iter().map(describe).collect()
}

/// A data-parallel optimizer for a candle model in a `VarMap`, which synchronizes each variable by all-reduce or
/// through a parameter server, as a [`Strategy`] says. It keeps `f32` master weights in a [`Replica`], and writes them
/// to the model's variables after each step. Call [`leave`](Self::leave) when training ends.
///
/// ```
/// use rankwise::nn::candle_core::{DType, Device};
/// use rankwise::nn::candle_nn::{Init, VarMap};
/// use rankwise::nn::{Result, Synchronized};
/// use rankwise::sync::{PSSynchronizer, Strategy};
///
/// let strategy = Strategy::uniform(PSSynchronizer::on_rank(0));
/// rankwise::run(&rankwise::Config::with_ranks(2), |session| -> Result<()> {
///     let variables = VarMap::new();
///     let weight = variables.get((), "weight", Init::Const(1.0), DType::F32, &Device::Cpu)?;
///     let mut optimizer =
///         Synchronized::new(session.world(), &variables, &[], &strategy, &Default::default())?;
///     assert_eq!(optimizer.backward_step(&weight.sqr()?, 0.1)?.loss, Some(1.0));
///     assert!(weight.to_scalar::<f32>()? < 1.0);
///     optimizer.leave()
/// })?;
/// # Ok::<_, rankwise::nn::Error>(())
/// ```
#[derive(Debug)]
pub struct Synchronized {
    replica: Replica,
    /// In the replica's order, each with whether its user pulls its rows.
    variables: Vec<(Var, bool)>,
}

impl Synchronized {
    /// Creates the optimizer, and broadcasts rank 0's values of `variables`, which are matched by name. For the
    /// variables named in `sparse`, only the gradient's nonzero rows are sent.
    ///
    /// This is a blocking collective. Call it after the model is built.
    pub fn new(
        group: &Group,
        variables: &VarMap,
        sparse: &[&str],
        strategy: &Strategy,
        optimizer: &OptimizerConfig,
    ) -> Result<Self> {
        let listed = self::variables(variables, sparse).inspect_err(|error| group.abort(error))?;
        let variables = by_name(variables).into_iter().map(|(_, variable)| variable);
        Self::start(&group.into(), listed.into_iter().zip(variables).collect(), strategy, optimizer)
    }

    /// Like [`new`](Self::new), but for a model of [tensor-parallel layers](super::parallel) that were built from
    /// `shards`. The gradient norm and checkpoints cover the whole mesh.
    pub fn of_shards(
        shards: &Shards,
        strategy: &Strategy,
        optimizer: &OptimizerConfig,
    ) -> Result<Self> {
        Self::start(shards.mesh(), shards.trained()?, strategy, optimizer)
    }

    fn start(
        mesh: &Mesh,
        variables: Vec<(Variable, Var)>,
        strategy: &Strategy,
        optimizer: &OptimizerConfig,
    ) -> Result<Self> {
        let listed = variables.iter().map(|(listed, it)| Ok((listed.clone(), to_host(it)?)));
        let listed = listed.collect::<Result<Vec<_>>>().inspect_err(|error| mesh.abort(error))?;
        let replica = Replica::new(mesh, listed, strategy, optimizer)?;
        let variables = variables.into_iter().map(|(_, it)| (it, false)).collect();
        let synchronized = Self { replica, variables };
        synchronized.set_variables()?;
        // An asynchronous worker could change a sparse variable before another has pulled it.
        mesh.data_and_context().named("first values are set").blocking().barrier()?;
        Ok(synchronized)
    }

    /// Writes the replica's weights to the model's variables, except those that [`pull_rows`](Self::pull_rows) has been
    /// called for. Call it after loading a checkpoint.
    pub fn set_variables(&self) -> Result<()> {
        for (index, (variable, _)) in self.variables.iter().enumerate().filter(|(_, it)| !it.1) {
            variable.set(&shaped_like(variable, self.replica.values(index)?.to_vec())?)?;
        }
        Ok(())
    }

    /// Runs the backward pass of `loss`, and then a [`step`](Self::step) with the learning rate `lr`. The returned
    /// [`Update::loss`] is the mean of the workers' losses.
    pub fn backward_step(&mut self, loss: &Tensor, lr: f64) -> Result<Update> {
        self.add(&loss.backward()?)?;
        self.replica.add_loss(to_host::<f64>(loss)?.iter().sum(), 1.0);
        self.step(lr)
    }

    /// Adds a micro-batch's gradients to the current step's, for gradient accumulation.
    pub fn add(&mut self, gradients: &GradStore) -> Result<()> {
        for (index, (variable, _)) in self.variables.iter().enumerate() {
            if let Some(gradient) = gradients.get(variable) {
                self.replica.add(index, &to_host(gradient)?)?;
            }
        }
        Ok(())
    }

    /// Takes an optimizer step with the learning rate `lr`, as [`Replica::step`] does, and writes the new weights to
    /// the model's variables.
    pub fn step(&mut self, lr: f64) -> Result<Update> {
        let update = self.replica.step(lr)?;
        self.set_variables().map(|()| update)
    }

    /// Updates only the given `rows` of the model's variable `name`, which avoids fetching a whole embedding table from
    /// its parameter server. After the first call, steps no longer write to that variable, so call this before each
    /// forward pass with the rows that the pass will use.
    pub fn pull_rows(&mut self, name: &str, rows: &[usize]) -> Result<()> {
        let index = self.replica.variables().binary_search_by(|it| it.name.as_str().cmp(name));
        let index = index.map_err(|_| error::variable(name, "the model has no such variable"))?;
        let mut rows = rows.to_vec();
        rows.sort_unstable();
        rows.dedup();
        let values = self.replica.rows(index, &rows)?;
        let (variable, is_pulled) = &mut self.variables[index];
        *is_pulled = true;
        if values.is_empty() {
            return Ok(());
        }
        let (width, device) = (values.len() / rows.len(), variable.device());
        let values =
            Tensor::from_vec(values, (rows.len(), width), device)?.to_dtype(variable.dtype())?;
        let places = Tensor::from_iter(rows.iter().map(|&row| row as i64), device)?.unsqueeze(1)?;
        let places = places.broadcast_as(values.shape())?.contiguous()?;
        // A reshaped view shares the variable's memory.
        Ok(variable.as_detached_tensor().reshape(((), width))?.scatter_set(&places, &values, 0)?)
    }

    /// Ends this worker's training and blocks until all workers have left, as [`Replica::leave`] does. It then writes
    /// the final weights to all of the model's variables.
    pub fn leave(&mut self) -> Result<()> {
        self.replica.leave()?;
        self.variables.iter_mut().for_each(|(_, is_pulled)| *is_pulled = false);
        self.set_variables()
    }

    /// Returns the underlying [`Replica`], for example to save a checkpoint. It indexes the variables sorted by name.
    pub fn replica(&mut self) -> &mut Replica {
        &mut self.replica
    }
}
