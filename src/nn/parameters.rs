//! A model's weights and gradients, behind handles.

use std::fmt;
use std::ops::DerefMut;
use std::sync::Arc;

use candle_core::{Device, Tensor};
use parking_lot::Mutex;

use super::{Pass, Result};
use crate::pool::Pool;
use crate::sync::{Replica, Variable};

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
    pub(super) replica: Mutex<Replica>,
    pub(super) pool: Arc<Pool>,
}

/// A [`Replica`] as the parameters of a model of our ops.
///
/// A step is one or more [`pass`](Self::pass)es, and then a step of the [`replica`](Self::replica).
#[derive(Clone)]
pub struct Parameters(pub(super) Arc<Store>);

impl Parameters {
    /// Fused ops will run on the replica's [threads](Replica::with_threads).
    pub fn new(replica: Replica) -> Self {
        let (variables, pool) = (replica.variables().to_vec(), replica.pool.clone());
        Self(Arc::new(Store { variables, replica: Mutex::new(replica), pool }))
    }

    /// The replica, to take a step or to leave. Ops and parameters wait while this is held.
    pub fn replica(&self) -> impl DerefMut<Target = Replica> {
        self.0.replica.lock()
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
    /// Its name.
    pub fn name(&self) -> &str {
        &self.store.variables[self.index].name
    }

    /// Its shape.
    pub fn shape(&self) -> &[usize] {
        &self.store.variables[self.index].shape
    }

    /// Its present values, which later steps leave as they are. See [`Replica::values`].
    pub fn values(&self) -> Result<Arc<Vec<f32>>> {
        Ok(self.store.replica.lock().shared_values(self.index)?.clone())
    }

    /// A copy of its [`Replica::gradient_sum`].
    pub fn gradient_sum(&self) -> Option<Vec<f32>> {
        self.store.replica.lock().gradient_sum(self.index).map(<[f32]>::to_vec)
    }

    pub(super) fn to_tensor(&self, device: &Device) -> Result<Tensor> {
        Ok(Tensor::from_slice(&self.values()?, self.shape(), device)?)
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
