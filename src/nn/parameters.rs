//! A model's weights and gradients, behind handles.

use std::fmt;
use std::sync::Arc;

use candle_core::{Device, Tensor};
use parking_lot::{Mutex, RwLock, RwLockReadGuard};

use super::pool::Pool;
use super::{Pass, Result};
use crate::sync::Gradients;
use crate::{Group, ReduceOp};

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

pub(super) struct Entry {
    pub(super) name: String,
    pub(super) shape: Vec<usize>,
    pub(super) values: RwLock<Vec<f32>>,
}

pub(super) struct Store {
    pub(super) entries: Vec<Entry>,
    pub(super) gradients: Mutex<Gradients>,
    pub(super) pool: Pool,
}

/// One rank's copy of a model's `f32` parameters, with their gradients summed over a group.
///
/// A step is one or more [`pass`](Self::pass)es, and then an [`Optimizer`](super::Optimizer) step.
#[derive(Clone)]
pub struct Parameters(pub(super) Arc<Store>);

impl Parameters {
    /// Takes each parameter's name, shape and values, in the order in which the model uses them,
    /// and gives all ranks the values of rank 0. The other ranks may pass no values. Fused ops and
    /// the optimizer run on `threads` threads. This is a collective, and it blocks.
    pub fn new(
        group: &Group,
        parameters: impl IntoIterator<Item = (String, Vec<usize>, Vec<f32>)>,
        threads: usize,
    ) -> Result<Self> {
        let entry = |(name, shape, values)| Entry { name, shape, values: RwLock::new(values) };
        let mut entries: Vec<_> = parameters.into_iter().map(entry).collect();
        // The backward pass reaches them in reverse.
        entries.reverse();
        let shapes: Vec<_> = entries.iter().map(|e| (e.name.clone(), e.shape.clone())).collect();
        let gradients = Gradients::new(group, &shapes, ReduceOp::Sum)?;
        for &index in gradients.order() {
            let Entry { name, shape, values } = &mut entries[index];
            let (values, len) = (values.get_mut(), shape.iter().product());
            if values.is_empty() && group.rank() != 0 {
                *values = vec![0.0; len];
            }
            if values.len() != len {
                let problem = format!("{name} has {} values for the shape {shape:?}", values.len());
                group.abort(&problem);
                return Err(candle_core::Error::Msg(problem).into());
            }
            group.named(name.as_str()).blocking().broadcast(values, 0)?;
        }
        let pool = Pool::new(threads)?;
        Ok(Self(Arc::new(Store { entries, gradients: Mutex::new(gradients), pool })))
    }

    /// The parameter of this name.
    pub fn get(&self, name: &str) -> Result<Parameter> {
        let found = self.iter().find(|parameter| parameter.name() == name);
        Ok(found.ok_or_else(|| candle_core::Error::Msg(format!("there is no parameter {name}")))?)
    }

    /// All parameters, in the order in which they were given.
    pub fn iter(&self) -> impl Iterator<Item = Parameter> {
        (0..self.0.entries.len()).rev().map(|index| Parameter { store: self.0.clone(), index })
    }

    /// Starts a forward and backward pass, whose gradients add to those of the step so far.
    pub fn pass(&self, form: Form) -> Result<Pass> {
        Pass::new(self.0.clone(), form)
    }

    /// How many gradient buckets of this step have been reduced so far. It does not block.
    pub fn finished_buckets(&self) -> usize {
        self.0.gradients.lock().finished_buckets()
    }

    /// Fails the reduction of gradients on all ranks, for a rank that cannot finish its step.
    pub fn abort(&self, reason: impl fmt::Display) {
        self.0.gradients.lock().abort(reason);
    }

    /// Blocks until this step's gradients are summed over the group. The optimizer does so itself.
    pub fn finish_gradients(&self) -> Result<()> {
        Ok(self.0.gradients.lock().finish()?)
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
        &self.store.entries[self.index].name
    }

    /// Its shape.
    pub fn shape(&self) -> &[usize] {
        &self.store.entries[self.index].shape
    }

    /// Calls `read` with its present values.
    pub fn with_values<R>(&self, read: impl FnOnce(&[f32]) -> R) -> R {
        read(&self.fetch())
    }

    /// A copy of its gradient, after [`Parameters::finish_gradients`], if any rank had one.
    pub fn gradient(&self) -> Option<Vec<f32>> {
        self.store.gradients.lock().get(self.index).map(<[f32]>::to_vec)
    }

    pub(super) fn fetch(&self) -> RwLockReadGuard<'_, Vec<f32>> {
        self.store.entries[self.index].values.read_recursive()
    }

    pub(super) fn to_tensor(&self, device: &Device) -> candle_core::Result<Tensor> {
        Tensor::from_slice(&self.fetch(), self.shape(), device)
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
