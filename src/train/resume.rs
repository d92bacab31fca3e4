//! Which checkpoint a run goes on from, and whether it may write where it is told to.

use std::path::{Path, PathBuf};

use super::output::{self, Claim};
use super::trainer_state::TrainerState;
use super::{Error, Result, launcher};
use crate::Group;
use crate::checkpoint::{self, Checkpoints};
use crate::config::{Resume, TrainConfig};
use crate::group::agreement::all_gather_object;

/// Within a run's output folder.
pub(super) const FOLDER: &str = "checkpoints";

pub(super) fn checkpoints(output: &Path) -> Checkpoints {
    Checkpoints::new(output.join(FOLDER))
}

/// The folder itself if it is a checkpoint, or else the newest of a run's output or of a folder of them.
pub(super) fn newest_in(folder: &Path) -> Result<Option<PathBuf>> {
    match checkpoint::is_checkpoint(folder) {
        true => Ok(Some(folder.to_owned())),
        false => Ok(checkpoints(folder).latest()?.or(Checkpoints::new(folder).latest()?)),
    }
}

/// The checkpoint to start from, if there is one.
pub(super) fn find(train: &TrainConfig) -> Result<Option<PathBuf>> {
    let own =
        train.output.as_deref().map(|output| checkpoints(output).latest()).transpose()?.flatten();
    if let Some(own) = own.as_ref().filter(|_| launcher::is_restart())
        && TrainerState::is_of_this_run(&checkpoint::progress(own)?[0])
    {
        return Ok(Some(own.clone()));
    }
    match &train.resume {
        None => Ok(None),
        Some(Resume::Auto) => Ok(own),
        Some(Resume::From(folder)) => {
            let found = newest_in(folder)?;
            let problem = || {
                format!("{} has no checkpoint; train.checkpoint_every saves them", folder.display())
            };
            found.map(Some).ok_or_else(|| Error::setting("train.resume", problem()))
        }
    }
}

/// A run may replace what is in its output folder if it goes on from the newest checkpoint there, or
/// restarts the run that was let in last. It says whether this one goes on from any checkpoint there.
pub(super) fn check_output(
    train: &TrainConfig,
    claim: &Claim,
    resumed: Option<&Path>,
) -> Result<bool> {
    let (output, may_replace) = (claim.folder(), train.overwrite || claim.is_restarted());
    let own = checkpoints(output).latest()?;
    let [own_place, resumed] = [own.as_deref(), resumed].map(|path| path?.canonicalize().ok());
    let continues = own_place.is_some() && own_place == resumed;
    if own.is_some() && !continues && !may_replace {
        let problem = "it has checkpoints; set train.resume = \"auto\" to go on from the newest, choose \
                       another train.output, or set train.overwrite = true";
        return Err(Error::output(output, problem));
    }
    let is_own =
        own_place.zip(resumed).is_some_and(|(own, resumed)| own.parent() == resumed.parent());
    let advice = "choose another train.output, or set train.overwrite = true";
    output::check_model(output, continues || may_replace, advice)?;
    claim.sign().map(|()| is_own)
}

/// Every rank writes its part of a checkpoint, so all must see the folder that rank 0 has claimed.
pub(super) fn check_shared(world: &Group, output: &Path) -> Result<()> {
    let failed = |cause| Error::output(output, format!("rank {}: {cause}", world.rank()));
    let probe = (world.rank() == 0)
        .then(|| tempfile::Builder::new().prefix(output::STAGING).tempdir_in(output));
    let probe = probe.transpose().map_err(failed)?;
    let name = probe.as_ref().and_then(|probe| probe.path().file_name()).map(ToOwned::to_owned);
    let name = all_gather_object(world, "the output is claimed", Ok(name))?.swap_remove(0);
    let written = tempfile::tempfile_in(output.join(name.unwrap_or_default())).map(drop);
    let problems =
        all_gather_object(world, "the output is seen", Ok(written.err().map(|it| it.to_string())))?;
    match problems.iter().enumerate().find_map(|(rank, problem)| Some((rank, problem.as_ref()?))) {
        Some((rank, cause)) => Err(Error::output(
            output,
            format!(
                "all ranks must see one folder, and rank {rank} cannot write in that of rank 0: {cause}"
            ),
        )),
        None => Ok(()),
    }
}
