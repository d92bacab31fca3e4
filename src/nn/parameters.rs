//! A model's weights and gradients, behind handles.

use std::fmt;
use std::ops::DerefMut;
use std::sync::Arc;

use candle_core::{Device, Tensor, Var};
use parking_lot::Mutex;

use super::{Pass, Result, Store, Weights};
use crate::ops::{Param, Params};
use crate::sync::Variable;

/// How a [`Pass`] computes its ops.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Form {
    /// Fused kernels with hand-written backward passes, on the store's device.
    Fused,
    /// candle's own tensor ops and autograd, on the given device. This form is slower, and is the reference that the
    /// fused form is tested against.
    Plain(Device),
}

/// The parameters of a model that is built from the ops of a [`Pass`]. A [`Replica`](crate::sync::Replica) or a
/// [`Sharded`](crate::zero::Sharded) holds their weights, gradients and optimizer state.
///
/// A training step runs one [`pass`](Self::pass) for each micro-batch, and then calls [`Store::step`] on the
/// [`store`](Self::store).
///
/// ```
/// use rankwise::nn::{Form, Parameters, Result};
/// use rankwise::sync::{Replica, Strategy, Variable};
///
/// rankwise::run(&rankwise::Config::with_ranks(2), |session| -> Result<()> {
///     let table = [(Variable::dense("table", [2, 2]), vec![0.1, 0.2, 0.3, 0.4])];
///     let replica = Replica::new(session.world(), table, &Strategy::default(), &Default::default())?;
///     let parameters = Parameters::new(replica);
///     let (table, mut losses) = (parameters.get("table")?, Vec::new());
///     for _ in 0..2 {
///         // It learns that token 1 follows token 0.
///         let pass = parameters.pass(Form::Fused)?;
///         let loss = pass.cross_entropy(&pass.embed(&table, &[0], None)?, &table, &[1])?;
///         losses.push(loss.to_scalar::<f32>()?);
///         pass.backward(&loss)?;
///         parameters.store().step(0.1)?;
///     }
///     assert!(losses[1] < losses[0]);
///     Ok(parameters.store().replica().unwrap().leave()?)
/// })?;
/// # Ok::<_, rankwise::nn::Error>(())
/// ```
#[derive(Clone)]
pub struct Parameters {
    store: Arc<Mutex<Store>>,
    pub(crate) params: Arc<Params>,
}

impl Parameters {
    /// Wraps a [`Replica`](crate::sync::Replica) or a [`Sharded`](crate::zero::Sharded) as a model's parameters. Fused
    /// ops will run on that store's compute threads.
    pub fn new(store: impl Into<Store>) -> Self {
        let store = Arc::new(Mutex::new(store.into()));
        Self { params: Params::new(store.clone()), store }
    }

    /// Locks and returns the store, for an optimizer step or a checkpoint. Ops and [`Parameter::values`] block while
    /// the guard is held, so drop it before using them.
    pub fn store(&self) -> impl DerefMut<Target = Store> {
        self.store.lock()
    }

    /// The name of [`store`](Self::store) in version 0.1.
    pub fn keeper(&self) -> impl DerefMut<Target = Store> {
        self.store()
    }

    /// Returns the parameter called `name`, or an error if there is none.
    pub fn get(&self, name: &str) -> Result<Parameter> {
        Ok(Parameter(self.params.get(name)?))
    }

    /// Iterates over all parameters, in the order in which they were given to the store.
    pub fn iter(&self) -> impl Iterator<Item = Parameter> {
        self.params.iter().map(Parameter)
    }

    /// Starts the forward and backward pass of one micro-batch. Its gradients are added to those that the current step
    /// has accumulated.
    pub fn pass(&self, form: Form) -> Result<Pass> {
        Pass::new(self.params.clone(), form)
    }
}

/// A handle to one parameter tensor of a model. Fused ops fetch the weights through it when they need them, forward and
/// backward, so the autograd graph does not keep the weights in memory.
#[derive(Clone)]
pub struct Parameter(pub(super) Param);

impl Parameter {
    /// Returns the [`Variable`] that describes this parameter in its store.
    pub fn variable(&self) -> &Variable {
        self.0.variable()
    }

    /// Returns the parameter's name.
    pub fn name(&self) -> &str {
        &self.variable().name
    }

    /// Returns the parameter's shape on this rank. Under tensor parallelism, that is the shape of this rank's slice.
    pub fn shape(&self) -> &[usize] {
        &self.variable().shape
    }

    /// Returns a snapshot of the parameter's values, which later steps do not change. At ZeRO stage 3 this is a
    /// collective.
    pub fn values(&self) -> Result<Weights> {
        Ok(Weights(self.0.params.store().unshard_to_host(self.0.index)?))
    }
}

/// A copy of a parameter's present values. If it `is_tracked` and not frozen, the copy is a variable.
pub(super) fn to_tensor(parameter: &Param, device: &Device, is_tracked: bool) -> Result<Tensor> {
    let values = parameter.params.store().unshard_to_host(parameter.index)?;
    Ok(match is_tracked && parameter.requires_grad() {
        true => Var::from_slice(values.as_slice(), parameter.shape(), device)?.into_inner(),
        false => Tensor::from_slice(values.as_slice(), parameter.shape(), device)?,
    })
}

pub(super) fn handles(parameters: &[Parameter]) -> Vec<Param> {
    parameters.iter().map(|parameter| parameter.0.clone()).collect()
}

impl fmt::Debug for Parameter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Debug for Parameters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.iter()).finish()
    }
}
