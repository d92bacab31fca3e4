//! A model's weights and gradients, behind handles.

use std::fmt;
use std::ops::{DerefMut, Range};
use std::sync::Arc;

use candle_core::{Device, Tensor};
use parking_lot::Mutex;

use super::{Keeper, Pass, Result, Weights};
use crate::mesh::Division;
use crate::pool::Pool;
use crate::sync::Variable;

/// How a [`Pass`] computes its ops.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Form {
    /// Fused kernels with hand-written backward passes, on the processor.
    Fused,
    /// candle's own tensor ops and autograd, on any device. It is slower, and is what the fused
    /// form is tested against.
    Plain(Device),
}

pub(super) struct Store {
    pub(super) variables: Vec<Variable>,
    pub(super) keeper: Mutex<Keeper>,
    pub(super) pool: Arc<Pool>,
    pub(super) division: Division,
}

/// A [`Replica`](crate::sync::Replica) or a [`Sharded`](crate::zero::Sharded) as the parameters of a
/// model of our ops.
///
/// A step is one or more [`pass`](Self::pass)es, and then a step of the [`keeper`](Self::keeper).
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
///         parameters.keeper().step(0.1)?;
///     }
///     assert!(losses[1] < losses[0]);
///     Ok(parameters.keeper().replica().unwrap().leave()?)
/// })?;
/// # Ok::<_, rankwise::nn::Error>(())
/// ```
#[derive(Clone)]
pub struct Parameters(pub(super) Arc<Store>);

impl Parameters {
    /// Fused ops will run on the keeper's threads.
    pub fn new(keeper: impl Into<Keeper>) -> Self {
        let keeper = keeper.into();
        let (variables, pool) = (keeper.variables().to_vec(), keeper.pool());
        let division = keeper.division().clone();
        Self(Arc::new(Store { variables, keeper: Mutex::new(keeper), pool, division }))
    }

    /// The keeper, to take a step or a checkpoint. Ops and parameters wait while this is held.
    pub fn keeper(&self) -> impl DerefMut<Target = Keeper> {
        self.0.keeper.lock()
    }

    /// The parameter of this name.
    pub fn get(&self, name: &str) -> Result<Parameter> {
        let found = self.iter().find(|parameter| parameter.name() == name);
        Ok(found.ok_or_else(|| candle_core::Error::Msg(format!("there is no parameter {name}")))?)
    }

    /// All parameters, in the order in which they were given.
    pub fn iter(&self) -> impl Iterator<Item = Parameter> {
        (0..self.0.variables.len()).map(|index| Parameter { store: self.0.clone(), index })
    }

    /// Starts a forward and backward pass, whose gradients add to those of the step so far.
    pub fn pass(&self, form: Form) -> Result<Pass> {
        Pass::new(self.0.clone(), form)
    }
}

/// A handle to one parameter. Ops fetch its weights through it when they need them, forward and
/// backward, so that the autograd graph never holds them.
#[derive(Clone)]
pub struct Parameter {
    pub(super) store: Arc<Store>,
    pub(super) index: usize,
}

impl Parameter {
    /// What its keeper was told of it.
    pub fn variable(&self) -> &Variable {
        &self.store.variables[self.index]
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.variable().name
    }

    /// Its shape on this rank.
    pub fn shape(&self) -> &[usize] {
        &self.variable().shape
    }

    /// Its present values, which later steps leave as they are. At stage 3 this is a collective.
    pub fn values(&self) -> Result<Weights> {
        Ok(self.store.keeper.lock().values(self.index)?)
    }

    pub(super) fn to_tensor(&self, device: &Device) -> Result<Tensor> {
        Ok(Tensor::from_slice(&self.values()?, self.shape(), device)?)
    }

    /// Whether any two tensor-parallel ranks hold the same of it.
    pub(super) fn has_copies(&self) -> bool {
        self.store.division.has_copies(self.index)
    }

    /// This rank's range of an axis, of which each tensor-parallel rank must have its own.
    pub(super) fn range_of(&self, axis: usize) -> candle_core::Result<Range<usize>> {
        let whole = || 0..self.shape().get(axis).copied().unwrap_or(0);
        match self.variable().slice() {
            _ if self.store.division.mesh.tensor().is_none() => Ok(whole()),
            Some(slice) if slice.axis == axis && !self.has_copies() => Ok(slice.range()),
            _ => {
                candle_core::bail!("each rank needs a slice of its own of axis {axis} of {self:?}")
            }
        }
    }

    /// The number of rows, if this is a matrix with `width` columns.
    pub(super) fn rows_of_width(&self, width: usize) -> candle_core::Result<usize> {
        match *self.shape() {
            [rows, columns] if rows > 0 && columns == width => Ok(rows),
            _ => candle_core::bail!("{self:?} does not take inputs of width {width}"),
        }
    }
}

impl fmt::Debug for Parameter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", self.name(), self.shape())
    }
}

impl fmt::Debug for Parameters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.iter()).finish()
    }
}
