//! Checkpoints that load on any world size, mesh, stage or strategy. `docs/checkpoints.md` has the format.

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

/// A folder of checkpoints, which all ranks must see.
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

/// How far a run has come.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// The steps that are done.
    pub step: u64,
    /// How much of the data they have used, in any unit.
    pub data_position: u64,
    /// Anything else, up to 1 GiB.
    pub user_bytes: Vec<u8>,
}

impl Progress {
    /// With no bytes of the user's.
    pub fn new(step: u64, data_position: u64) -> Self {
        Self { step, data_position, user_bytes: Vec::new() }
    }
}

/// What can be saved and loaded: `&mut` a [`Replica`](crate::sync::Replica) or a
/// [`Sharded`](crate::zero::Sharded).
pub struct State<'a>(pub(crate) &'a mut ParamStore);

impl fmt::Debug for State<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("State").finish_non_exhaustive()
    }
}

impl Checkpoints {
    /// The folder is made by the first save. The newest two checkpoints are kept.
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        Self { folder: folder.into(), kept: 2, spared: None, epoch: None }
    }

    /// Keeps the newest `count`, and at least one.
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

    /// The folder of the newest whole checkpoint, if there is one.
    pub fn latest(&self) -> Result<Option<PathBuf>> {
        Ok(folder::list(&self.folder)?.pop().map(|(_, path)| path))
    }

    /// Removes them all. One rank calls it.
    pub fn clear(&self) -> Result<()> {
        folder::prune(&self.folder, 0, None, || ())
    }

    /// Saves `state` between two steps, with each rank's `progress`, and returns the new folder. This
    /// is a collective, and it blocks. If any rank cannot write its part, all get that error, the
    /// earlier checkpoints stay as they are, and training can go on. A rank that is silent for
    /// `cluster.timeout` fails the others with a time-out.
    pub fn save<'a>(&self, state: impl Into<State<'a>>, progress: &Progress) -> Result<PathBuf> {
        save::save(self, state.into().0, progress)
    }

    /// Does as [`save`](Self::save), but blocks only to copy this rank's part into the host's memory. A thread
    /// writes that while training goes on. The next save or load of `state` first waits for it, and so must
    /// you before the session ends.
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

/// What each rank gave with the checkpoint in this folder, in rank order. It needs no job.
pub fn progress(checkpoint: impl AsRef<Path>) -> Result<Vec<Progress>> {
    load::progress(checkpoint.as_ref(), &manifest::Manifest::read(checkpoint.as_ref())?)
}

/// Replaces `state` with the checkpoint in this folder, and returns its [`progress`]. This is a
/// collective, and it blocks. A checkpoint that is damaged or does not fit is refused on all ranks
/// before anything is replaced.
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
