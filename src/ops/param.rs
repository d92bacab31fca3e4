//! Handles by which ops reach a store's parameters.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::MappedMutexGuard;
use rankwise_actors::offload::Handle;

use super::{Result, bail};
use crate::params::{Compute, ParamStore, Slicing, Unsharded, Variable};

/// A store behind a lock, within whichever front owns it.
pub(crate) trait SharedStore: Send + Sync {
    fn store(&self) -> MappedMutexGuard<'_, ParamStore>;
}

/// A store, with what can be read of it without its lock.
pub(crate) struct Params {
    pub(crate) variables: Arc<[Variable]>,
    pub(crate) slicing: Slicing,
    pub(crate) compute: Compute,
    /// What takes activations off a device that has streams.
    #[cfg_attr(not(feature = "train"), expect(dead_code, reason = "only the trainer has streams"))]
    pub(super) offload: Option<Handle>,
    shared: Arc<dyn SharedStore>,
}

impl Params {
    pub(crate) fn new(shared: Arc<dyn SharedStore>) -> Arc<Self> {
        let store = shared.store();
        let variables = store.variables.clone();
        let (slicing, compute) = (store.slicing.clone(), store.compute().clone());
        let offload = store.activation_offload();
        drop(store);
        Arc::new(Self { variables, slicing, compute, offload, shared })
    }

    pub(crate) fn store(&self) -> MappedMutexGuard<'_, ParamStore> {
        self.shared.store()
    }

    pub(crate) fn iter(self: &Arc<Self>) -> impl Iterator<Item = Param> {
        (0..self.variables.len()).map(|index| Param { params: self.clone(), index })
    }

    pub(crate) fn get(self: &Arc<Self>, name: &str) -> Result<Param> {
        match self.variables.iter().position(|variable| variable.name == name) {
            Some(index) => Ok(Param { params: self.clone(), index }),
            None => bail!("there is no parameter {name}"),
        }
    }
}

/// One parameter. Ops fetch its weights for each use, forward and backward, so that no tape holds them.
#[derive(Clone)]
pub(crate) struct Param {
    pub(crate) params: Arc<Params>,
    pub(crate) index: usize,
}

impl Param {
    pub(crate) fn variable(&self) -> &Variable {
        &self.params.variables[self.index]
    }

    pub(crate) fn shape(&self) -> &[usize] {
        &self.variable().shape
    }

    pub(crate) fn requires_grad(&self) -> bool {
        !self.variable().is_frozen
    }

    pub(super) fn unshard(&self) -> crate::Result<Unsharded> {
        self.params.store().unshard(self.index)
    }

    /// Its weights in `zero.param_dtype`, for an op that widens only what it needs at once.
    pub(super) fn unshard_stored(&self) -> crate::Result<Unsharded> {
        self.params.store().unshard_stored(self.index)
    }

    /// Whether any two tensor-parallel ranks hold the same of it.
    pub(crate) fn has_copies(&self) -> bool {
        self.params.slicing.has_copies(self.index)
    }

    /// This rank's range of an axis, of which each tensor-parallel rank must have its own.
    pub(super) fn range_of(&self, axis: usize) -> Result<Range<usize>> {
        let whole = || 0..self.shape().get(axis).copied().unwrap_or(0);
        match self.variable().slice() {
            _ if self.params.slicing.mesh.tensor().is_none() => Ok(whole()),
            Some(slice) if slice.axis == axis && !self.has_copies() => Ok(slice.range()),
            _ => bail!("each rank needs a slice of its own of axis {axis} of {self:?}"),
        }
    }

    /// Refuses any shape but that of a matrix with `width` columns.
    pub(super) fn check_width(&self, width: usize) -> Result<()> {
        match *self.shape() {
            [rows, columns] if rows > 0 && columns == width => Ok(()),
            _ => bail!("{self:?} does not take inputs of width {width}"),
        }
    }
}

impl fmt::Debug for Param {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", self.variable().name, self.shape())
    }
}
