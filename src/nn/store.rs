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

/// The state behind some [`Parameters`](super::Parameters). Its methods are those that both kinds have.
#[derive(Debug)]
#[non_exhaustive]
pub enum Store {
    /// A whole copy, trained by a strategy.
    Replica(Box<Replica>),
    /// Shards.
    Sharded(Box<Sharded>),
}

/// A parameter's values at one moment. Drop them after their use, since sharded ones take up room.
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
    /// The replica, if it is one.
    pub fn replica(&mut self) -> Option<&mut Replica> {
        if let Self::Replica(replica) = self { Some(replica) } else { None }
    }

    /// See [`Replica::add_loss`].
    pub fn add_loss(&mut self, sum: f64, count: f64) {
        self.inner().add_loss(sum, count);
    }

    /// See [`Replica::step`] and [`Sharded::step`].
    pub fn step(&mut self, lr: f64) -> Result<Update> {
        self.inner().step(lr)
    }

    /// See [`Replica::abort`].
    pub fn abort(&self, reason: impl fmt::Display) {
        match self {
            Self::Replica(replica) => replica.abort(reason),
            Self::Sharded(sharded) => sharded.abort(reason),
        }
    }

    /// Gives the first tensor-parallel rank all of a variable's `f32` weights, between steps. This is a
    /// collective of those ranks, and for shards also of those that divide the data.
    pub fn whole_weights(&mut self, variable: usize) -> Result<Option<Weights>> {
        Ok(self.inner().whole_weights(variable)?.map(Weights::of))
    }

    /// Gives every rank its own slice of them. For shards this is a collective.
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
