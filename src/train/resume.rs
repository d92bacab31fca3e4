//! Which checkpoint a run goes on from, and whether it may write where it is told to.

use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};

use super::{Error, Result, export};
use crate::checkpoint::{self, Checkpoints};
use crate::config::{Resume, TrainConfig};

/// Within a run's output folder.
const FOLDER: &str = "checkpoints";

pub(super) fn checkpoints(output: &Path) -> Checkpoints {
    Checkpoints::new(output.join(FOLDER))
}

/// What `rankwise run` calls this run through all its restarts. Checkpoints carry it, so that a restart
/// never takes up an earlier run's.
pub(super) fn run_name() -> Vec<u8> {
    std::env::var("RANKWISE_RUN").unwrap_or_default().into_bytes()
}

/// The checkpoint to start from, if there is one.
pub(super) fn find(train: &TrainConfig) -> Result<Option<PathBuf>> {
    let own =
        train.output.as_deref().map(|output| checkpoints(output).latest()).transpose()?.flatten();
    let is_restart = std::env::var("RANKWISE_RESTARTS").is_ok_and(|count| count != "0")
        && !run_name().is_empty();
    if let Some(own) = own.as_ref().filter(|_| is_restart)
        && checkpoint::progress(own)?[0].user_bytes == run_name()
    {
        return Ok(Some(own.clone()));
    }
    match &train.resume {
        None => Ok(None),
        Some(Resume::Auto) => Ok(own),
        Some(Resume::From(folder)) if checkpoint::is_checkpoint(folder) => Ok(Some(folder.clone())),
        Some(Resume::From(folder)) => {
            let found = checkpoints(folder).latest()?.or(Checkpoints::new(folder).latest()?);
            let problem = || {
                format!("{} has no checkpoint; train.checkpoint_every saves them", folder.display())
            };
            found.map(Some).ok_or_else(|| Error::setting("train.resume", problem()))
        }
    }
}

/// An output folder that no other run can use while this is held.
pub(super) struct Claim(File);

impl Drop for Claim {
    /// A child process that is just being started may share the file.
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}

/// Makes the output folder, and takes it. A file system that has no locks gives no protection.
pub(super) fn claim(output: &Path) -> Result<Claim> {
    let folder = std::fs::create_dir_all(output).and_then(|()| File::open(output));
    let folder = folder.map_err(|cause| Error::output(output, cause))?;
    match folder.try_lock() {
        Err(TryLockError::WouldBlock) => {
            return Err(Error::output(output, "another run is using it"));
        }
        Err(TryLockError::Error(cause)) => {
            tracing::warn!("could not lock {}: {cause}", output.display())
        }
        Ok(()) => {}
    }
    Ok(Claim(folder))
}

/// A run may replace what is in its output folder if it goes on from the newest checkpoint there. It
/// says whether this one does.
pub(super) fn check_output(train: &TrainConfig, resumed: Option<&Path>) -> Result<bool> {
    let Some(output) = &train.output else { return Ok(false) };
    let own = checkpoints(output).latest()?;
    let [own_place, resumed] = [own.as_deref(), resumed].map(|path| path?.canonicalize().ok());
    let continues = own_place.is_some() && own_place == resumed;
    if own.is_some() && !continues && !train.overwrite {
        let problem = "it has checkpoints; set train.resume = \"auto\" to go on from the newest, choose \
                       another train.output, or set train.overwrite = true";
        return Err(Error::output(output, problem));
    }
    export::check(output, continues || train.overwrite).map(|()| continues)
}
