//! ZeRO's stages 1 and 2, for a user's own candle model.

use std::sync::Arc;

use candle_core::backprop::GradStore;
use candle_core::{DType, Tensor, Var};
use candle_nn::VarMap;

use super::Result;
use super::data_parallel::{shaped_like, share_first_values, to_host};
use super::parallel::Shards;
use super::synchronized::by_name;
use crate::config::refuse;
use crate::sync::{Update, Variable};
use crate::zero::{ElementWise, Sharded};
use crate::{Config, Group, Mesh};

/// A ZeRO optimizer for a candle model in a `VarMap`. It shards and offloads its state as the `[zero]` and `[offload]`
/// settings say, and writes the new weights to the model's variables after each step.
///
/// It supports stages 0 to 2. For stage 3 (FSDP), use [`Parameters`](super::Parameters) with
/// [`Pass::block`](super::Pass::block).
///
/// ```
/// use rankwise::nn::candle_core::{DType, Device};
/// use rankwise::nn::candle_nn::{Init, VarMap};
/// use rankwise::nn::{Result, ShardedOptimizer};
///
/// let mut config = rankwise::Config::with_ranks(2);
/// config.zero.stage = 2;
/// rankwise::run(&config, |session| -> Result<()> {
///     let variables = VarMap::new();
///     let weight = variables.get((), "weight", Init::Const(1.0), DType::F32, &Device::Cpu)?;
///     let mut optimizer = ShardedOptimizer::new(session.world(), &variables, &[], &config, None)?;
///     assert_eq!(optimizer.backward_step(&weight.sqr()?, 0.1)?.grad_norm, 2.0);
///     assert!(weight.to_scalar::<f32>()? < 1.0);
///     Ok(())
/// })?;
/// # Ok::<_, rankwise::nn::Error>(())
/// ```
#[derive(Debug)]
pub struct ShardedOptimizer {
    sharded: Sharded,
    /// In the order of their names, each with the gradient that has not been handed over.
    variables: Vec<(Var, Option<Tensor>)>,
    reduces_each_batch: bool,
    has_reduced: bool,
}

impl ShardedOptimizer {
    /// Creates the optimizer, and broadcasts rank 0's values of `variables`, which are matched by name. The variables
    /// named in `frozen` are never updated. If `optimizer` is `None`, the update rule is that of `config.optimizer`.
    ///
    /// This is a blocking collective. Call it after the model is built. It fails if `zero.stage` is 3, if `frozen` has
    /// an unknown name, or if a variable is not `f32`, `f16` or `bf16`.
    pub fn new(
        group: &Group,
        variables: &VarMap,
        frozen: &[&str],
        config: &Config,
        optimizer: Option<Arc<dyn ElementWise>>,
    ) -> Result<Self> {
        let marked = super::variables(variables, frozen).inspect_err(|error| group.abort(error))?;
        let freeze = |mut it: Variable| {
            it.is_frozen = std::mem::take(&mut it.is_sparse);
            it
        };
        let listed = Vec::from_iter(marked.into_iter().map(freeze));
        Self::start(&group.into(), (&listed, by_name(variables)), config, optimizer)
    }

    /// Like [`new`](Self::new), but for a model of [tensor-parallel layers](super::parallel) that were built from
    /// `shards`. The gradient norm and checkpoints cover the whole mesh.
    pub fn of_shards(
        shards: &Shards,
        config: &Config,
        optimizer: Option<Arc<dyn ElementWise>>,
    ) -> Result<Self> {
        Self::start(
            shards.mesh(),
            (&shards.variables()?, by_name(&shards.var_map()?)),
            config,
            optimizer,
        )
    }

    fn start(
        mesh: &Mesh,
        (listed, named): (&[Variable], Vec<(String, Var)>),
        config: &Config,
        optimizer: Option<Arc<dyn ElementWise>>,
    ) -> Result<Self> {
        if config.zero.stage == 3 {
            let problem =
                "a VarMap holds whole weights; for stage 3, use `Parameters` with `Pass::block`";
            let error = refuse("zero.stage", problem);
            mesh.pass_on(&error);
            return Err(error.into());
        }
        share_first_values(mesh.data_and_context(), &named)
            .inspect_err(|error| mesh.abort(error))?;

        // The model's own variables are the whole copy, so no second one is kept.
        let mut settings = config.clone();
        settings.zero.stage = if config.zero.stage == 0 { 0 } else { 3 };
        let load = |index: usize, range: std::ops::Range<usize>| -> Result<_> {
            Ok(to_host(&named[index].1.flatten_all()?.narrow(0, range.start, range.len())?)?)
        };
        let sharded = match optimizer {
            Some(own) => Sharded::with_optimizer(mesh, listed, &settings, own, load),
            None => Sharded::new(mesh, listed, &settings, load),
        }?;
        let variables = named.into_iter().map(|(_, variable)| (variable, None)).collect();
        let mut optimizer = Self {
            sharded,
            variables,
            reduces_each_batch: config.zero.stage == 2,
            has_reduced: false,
        };
        optimizer.set_variables().map(|()| optimizer)
    }

    /// Gathers the sharded weights and writes them to the model's variables. Call it after loading a checkpoint. This
    /// is a blocking collective.
    pub fn set_variables(&mut self) -> Result<()> {
        for (index, (variable, _)) in self.variables.iter().enumerate() {
            variable.set(&shaped_like(variable, self.sharded.values(index)?.to_vec())?)?;
        }
        Ok(())
    }

    /// Runs the backward pass of `loss`, and then a [`step`](Self::step) with the learning rate `lr`. The returned
    /// [`Update::loss`] is the mean of the ranks' losses.
    pub fn backward_step(&mut self, loss: &Tensor, lr: f64) -> Result<Update> {
        self.add(loss.backward()?)?;
        self.sharded.add_loss(to_host::<f64>(loss)?.iter().sum(), 1.0);
        self.step(lr)
    }

    /// Adds a micro-batch's gradients to the current step's, for gradient accumulation. At ZeRO stage 2 this is a
    /// collective, since it reduces the gradients to their shards.
    pub fn add(&mut self, mut gradients: GradStore) -> Result<()> {
        for (variable, sum) in &mut self.variables {
            if let Some(gradient) = gradients.remove(variable) {
                let gradient = gradient.to_dtype(DType::F32)?;
                *sum =
                    Some(sum.take().map_or(Ok(gradient.clone()), |sum| sum + gradient)?.detach());
            }
        }
        drop(gradients);
        if self.reduces_each_batch { self.hand_over() } else { Ok(()) }
    }

    fn hand_over(&mut self) -> Result<()> {
        if std::mem::replace(&mut self.has_reduced, true) {
            self.sharded.next_micro_batch()?;
        }
        for (index, (_, gradient)) in self.variables.iter_mut().enumerate().rev() {
            if let Some(gradient) = gradient.take() {
                self.sharded.add(index, &to_host(&gradient)?)?;
            }
            self.sharded.ready(index)?;
        }
        Ok(())
    }

    /// Takes an optimizer step with the learning rate `lr`, as [`Sharded::step`] does, and writes the new weights to
    /// the model's variables. This is a blocking collective.
    pub fn step(&mut self, lr: f64) -> Result<Update> {
        if !self.has_reduced || self.variables.iter().any(|(_, gradient)| gradient.is_some()) {
            self.hand_over()?;
        }
        let update = self.sharded.step(lr)?;
        self.has_reduced = false;
        self.set_variables().map(|()| update)
    }

    /// Returns the underlying [`Sharded`], to save or load a checkpoint. It indexes the variables sorted by name.
    pub fn sharded(&mut self) -> &mut Sharded {
        &mut self.sharded
    }
}
