//! Distributed checkpoints of weights and optimizer state, like `torch.distributed.checkpoint`. A checkpoint can be
//! loaded with any world size, mesh, ZeRO stage or synchronization strategy.
//!
//! Save with [`Checkpoints`], and restore with [`load()`]. `docs/checkpoints.md` describes the format.

mod check_in;
mod folder;
mod load;
mod manifest;
mod parts;
#[cfg(feature = "candle")]
pub(crate) mod pretrained;
#[cfg(feature = "train")]
mod reader;
mod save;
mod source;
pub(crate) mod tensors;
mod write;

use std::fmt;
use std::path::{Path, PathBuf};

#[cfg(feature = "train")]
pub(crate) use folder::was_removed;
#[cfg(feature = "train")]
pub(crate) use reader::Reader;

use crate::params::{ParamStore, Variable};
use crate::{Group, Pending, Result};

/// A folder that holds a run's checkpoints, each in a subfolder. It must be on a file system that all ranks share.
///
/// ```
/// use rankwise::checkpoint::{self, Checkpoints, Progress};
/// use rankwise::sync::{Replica, Strategy, Variable};
/// use rankwise::{Config, Session};
///
/// # let folder = tempfile::tempdir().unwrap();
/// let checkpoints = Checkpoints::new(folder.path());
/// let model = |session: &Session, first: f32| {
///     let variables = [(Variable::dense("bias", [2]), vec![first; 2])];
///     Replica::new(session.world(), variables, &Strategy::default(), &Default::default())
/// };
/// rankwise::run(&Config::with_ranks(2), |session| {
///     let mut replica = model(&session, 7.0)?;
///     checkpoints.save(&mut replica, &Progress::new(100, 0))?;
///     replica.leave()
/// })?;
///
/// let latest = checkpoints.latest()?.expect("one was saved");
/// rankwise::run(&Config::with_ranks(3), |session| {
///     let mut replica = model(&session, 0.0)?;
///     assert_eq!(checkpoint::load(&latest, &mut replica)?[0].step, 100);
///     assert_eq!(replica.values(0)?, [7.0, 7.0]);
///     replica.leave()
/// })?;
/// # Ok::<_, rankwise::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Checkpoints {
    folder: PathBuf,
    kept: usize,
    /// One that is kept beside those.
    spared: Option<PathBuf>,
    /// In an elastic run, that of the view whose members save.
    epoch: Option<u64>,
}

/// One rank's position in a training run, which is saved with a checkpoint so that the run can resume there.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// The number of completed steps.
    pub step: u64,
    /// How much of the data those steps have consumed, in a unit of your choice.
    pub data_position: u64,
    /// Any other state that you want to save, such as a random generator's, up to 1 GiB.
    pub user_bytes: Vec<u8>,
}

impl Progress {
    /// Creates a `Progress` with empty [`user_bytes`](Self::user_bytes).
    pub fn new(step: u64, data_position: u64) -> Self {
        Self { step, data_position, user_bytes: Vec::new() }
    }
}

/// A model's weights and optimizer state, borrowed for saving or loading. Where a function takes `impl Into<State>`,
/// pass a `&mut` reference to a [`Replica`](crate::sync::Replica) or a [`Sharded`](crate::zero::Sharded).
pub struct State<'a>(pub(crate) &'a mut ParamStore);

impl fmt::Debug for State<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("State").finish_non_exhaustive()
    }
}

impl Checkpoints {
    /// Creates a handle to `folder`, which the first save creates if it is missing. By default the newest two
    /// checkpoints are kept.
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        Self { folder: folder.into(), kept: 2, spared: None, epoch: None }
    }

    /// Sets how many of the newest checkpoints are kept when a save removes old ones. A `count` of 0 is treated as 1.
    #[must_use]
    pub fn keep(self, count: usize) -> Self {
        Self { kept: count.max(1), ..self }
    }

    /// Also keeps the checkpoint whose folder has this name.
    #[cfg(feature = "train")]
    pub(crate) fn sparing(self, name: Option<&str>) -> Self {
        Self { spared: name.map(|name| self.folder.join(name)), ..self }
    }

    /// Has its drafts named after a view, so that a rank of an earlier one that wakes late cannot touch them.
    #[cfg(feature = "train")]
    pub(crate) fn in_view(self, epoch: Option<u64>) -> Self {
        Self { epoch, ..self }
    }

    /// Removes what interrupted saves have left, so that none of them can be finished.
    #[cfg(feature = "train")]
    pub(crate) fn remove_drafts(&self) -> Result<()> {
        let removed = folder::remove_drafts(&self.folder, self.epoch, || ());
        removed.map(drop).map_err(|cause| rankwise_engine::error::checkpoint(&self.folder, cause))
    }

    /// Saves whole variables for an optimizer of this name and so many moments. The ranks of `group` take turns
    /// at them, and `state` is asked for each of this rank's by its index, in order.
    #[cfg(feature = "train")]
    pub(crate) fn save_in_turns(
        &self,
        group: &Group,
        model: ((&str, usize), &[&Variable]),
        state: impl FnMut(usize) -> crate::params::ParamState,
        progress: &Progress,
    ) -> Result<PathBuf> {
        save::save_in_turns(self, group, model, state, progress)
    }

    /// Returns the folder of the newest complete checkpoint, or `None` if there is none.
    pub fn latest(&self) -> Result<Option<PathBuf>> {
        Ok(folder::list(&self.folder)?.pop().map(|(_, path)| path))
    }

    /// Removes all checkpoints in the folder. This is not a collective, so call it on one rank only.
    pub fn clear(&self) -> Result<()> {
        folder::prune(&self.folder, 0, None, || ())?;
        // A later run would resume from one that stays.
        self.latest()?.map_or(Ok(()), |left| {
            Err(rankwise_engine::error::checkpoint(&left, "it could not be removed"))
        })
    }

    /// Saves `state` with each rank's `progress`, and returns the new checkpoint's folder. This is a blocking
    /// collective, which must be called between steps.
    ///
    /// If any rank cannot write its part, all ranks get that error, the earlier checkpoints stay intact, and training
    /// can continue. If a rank is silent for `cluster.timeout`, the others fail with a timeout.
    pub fn save<'a>(&self, state: impl Into<State<'a>>, progress: &Progress) -> Result<PathBuf> {
        save::save(self, state.into().0, progress)
    }

    /// Like [`save`](Self::save), but blocks only to copy this rank's part into host memory. A background thread writes
    /// the copy while training continues.
    ///
    /// The next save or load of `state` first waits for that write. Wait for the returned [`Pending`] before the
    /// session ends.
    pub fn async_save<'a>(
        &self,
        state: impl Into<State<'a>>,
        progress: &Progress,
    ) -> Result<Pending<PathBuf>> {
        save::async_save(self, state.into().0, progress)
    }
}

/// Whether this folder is itself one checkpoint.
#[cfg(feature = "train")]
pub(crate) fn is_checkpoint(folder: impl AsRef<Path>) -> bool {
    folder.as_ref().join(manifest::FILE).exists()
}

/// Reads the [`Progress`] that each rank saved in the folder `checkpoint`, in rank order. This is not a collective, and
/// needs no session.
pub fn progress(checkpoint: impl AsRef<Path>) -> Result<Vec<Progress>> {
    load::progress(checkpoint.as_ref(), &manifest::Manifest::read(checkpoint.as_ref())?)
}

/// Loads the weights and optimizer state in the folder `checkpoint` into `state`, and returns the [`Progress`] of each
/// rank that saved it. This is a blocking collective.
///
/// A checkpoint that is damaged or does not match the model is refused on all ranks, before anything is replaced.
pub fn load<'a>(
    checkpoint: impl AsRef<Path>,
    state: impl Into<State<'a>>,
) -> Result<Vec<Progress>> {
    load::load(checkpoint.as_ref(), state.into().0)
}

/// Checks that no step has begun. It gives an idle group of all of the store's ranks, and its variables
/// with their indices, in an order that those share. Pretrained ones are in their model's files already.
fn begin(store: &mut ParamStore) -> Result<(Group, Vec<(usize, Variable)>)> {
    store.pause("a checkpoint")?;
    // Its outcome goes to whoever began it.
    drop(store.saving.take().map(Pending::wait));
    let group = store.slicing.mesh.everyone().unwrap_or(store.group()).clone();
    let all = store.order().map(|index| (index, store.variables[index].clone()));
    Ok((group, all.filter(|(_, variable)| variable.pretrained.is_none()).collect()))
}

/// All that a checkpoint holds: a rank's `own` variables, and those of the other stages.
fn of_all_stages<'a>(store: &'a ParamStore, own: &'a [(usize, Variable)]) -> Vec<&'a Variable> {
    let all = own.iter().chain(&store.slicing.stages.elsewhere).map(|(_, variable)| variable);
    all.filter(|variable| variable.pretrained.is_none()).collect()
}
