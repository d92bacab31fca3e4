//! What holds a model's weights and takes its steps.

use std::fmt;
use std::ops::Deref;

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use rankwise_engine::compute::Tensor;

use crate::Result;
use crate::checkpoint::State;
use crate::ops::SharedStore;
use crate::params::{ParamStore, Unsharded};
use crate::sync::{Replica, Update};
use crate::zero::Sharded;

/// The weights, gradients and optimizer state behind a model's [`Parameters`](super::Parameters), either replicated or
/// sharded. Its methods are those that apply to both kinds.
#[derive(Debug)]
#[non_exhaustive]
pub enum Store {
    /// A full copy of the model, synchronized by all-reduce or by parameter servers.
    Replica(Box<Replica>),
    /// State that is sharded among the ranks by ZeRO.
    Sharded(Box<Sharded>),
}

/// A snapshot of a parameter's values, which dereferences to a flat `[f32]`. Drop it soon after use: for a sharded
/// parameter, it keeps the gathered copy in memory.
#[derive(Clone)]
pub struct Weights(pub(super) Unsharded);

impl Weights {
    fn of(values: Vec<f32>) -> Self {
        Self(Tensor::from(values).into())
    }
}

impl Deref for Weights {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        self.0.as_slice()
    }
}

impl fmt::Debug for Weights {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self[..].fmt(f)
    }
}

impl Store {
    /// Returns the [`Replica`], or `None` if the store is sharded.
    pub fn replica(&mut self) -> Option<&mut Replica> {
        if let Self::Replica(replica) = self { Some(replica) } else { None }
    }

    /// Adds the summed loss of `count` examples to the current step's. The step reports the mean as [`Update::loss`].
    pub fn add_loss(&mut self, sum: f64, count: f64) {
        self.inner().add_loss(sum, count);
    }

    /// Clips the gradients, updates the weights with the learning rate `lr`, and clears the gradients. See
    /// [`Replica::step`] and [`Sharded::step`].
    pub fn step(&mut self, lr: f64) -> Result<Update> {
        self.inner().step(lr)
    }

    /// Stops training on this rank, and gives the ranks that depend on it an error with `reason`. See
    /// [`Replica::abort`].
    pub fn abort(&self, reason: impl fmt::Display) {
        match self {
            Self::Replica(replica) => replica.abort(reason),
            Self::Sharded(sharded) => sharded.abort(reason),
        }
    }

    /// Gathers all tensor-parallel slices of the `f32` weights of the variable with index `variable`. The first
    /// tensor-parallel rank gets the whole tensor, and the others get `None`.
    ///
    /// Call it between steps. It is a collective of the tensor-parallel ranks, and for a sharded store also of the
    /// data-parallel ranks.
    pub fn whole_weights(&mut self, variable: usize) -> Result<Option<Weights>> {
        Ok(self.inner().whole_weights(variable)?.map(Weights::of))
    }

    /// Returns the `f32` master weights of the variable with index `variable`, or under tensor parallelism this rank's
    /// slice of them. For a sharded store this is a collective, to be called between steps.
    pub fn master_weights(&mut self, variable: usize) -> Result<Weights> {
        self.inner().master_weights(variable).map(Weights::of)
    }

    pub(crate) fn inner(&mut self) -> &mut ParamStore {
        match self {
            Self::Replica(replica) => &mut replica.0,
            Self::Sharded(sharded) => &mut sharded.0,
        }
    }
}

impl SharedStore for Mutex<Store> {
    fn store(&self) -> MappedMutexGuard<'_, ParamStore> {
        MutexGuard::map(self.lock(), Store::inner)
    }
}

impl From<ParamStore> for Store {
    fn from(store: ParamStore) -> Self {
        if store.stage.is_some() { Sharded(store).into() } else { Replica(store).into() }
    }
}

impl From<Replica> for Store {
    fn from(replica: Replica) -> Self {
        Self::Replica(Box::new(replica))
    }
}

impl From<Sharded> for Store {
    fn from(sharded: Sharded) -> Self {
        Self::Sharded(Box::new(sharded))
    }
}

impl<'a> From<&'a mut Store> for State<'a> {
    fn from(store: &'a mut Store) -> Self {
        Self(store.inner())
    }
}
