//! A run's output folder: who may write in it, and how a model there is replaced as a whole.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use parking_lot::Mutex;
use tempfile::TempDir;

use super::lora::{ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE};
use super::source::{
    CONFIG_FILE, GENERATION_FILE, TOKENIZER_COMPANIONS, TOKENIZER_FILE, TOOL_USE_FILE,
};
use super::{Error, Result, launcher, resume};
use crate::checkpoint::pretrained::{INDEX_FILE, WEIGHTS_FILE, shard_names};
use crate::checkpoint::was_removed;

/// NFS locks files for all hosts, but folders only for one. It holds the name of the last run that was let in.
const LOCK: &str = ".rankwise.lock";
/// What the names of unfinished folders begin with.
pub(super) const STAGING: &str = ".saving-";
/// A model that is whole and on the disk, until its files are in their places.
const WHOLE: &str = ".saved";
/// Those of a whole model, and those of an adapter.
const CONFIGS: [&str; 2] = [CONFIG_FILE, ADAPTER_CONFIG_FILE];
const WEIGHTS: [&str; 2] = [WEIGHTS_FILE, ADAPTER_WEIGHTS_FILE];

/// An output folder that no other run can use while this is held.
pub(super) struct Claim {
    folder: PathBuf,
    lock: Mutex<File>,
    /// The [`stamp`] of the last checkpoint that this run has saved.
    latest: Mutex<Option<(u64, SystemTime)>>,
}

/// What tells a folder from a copy of it.
fn stamp(folder: &Path) -> Option<(u64, SystemTime)> {
    let found = folder.metadata().ok()?;
    Some((found.ino(), found.modified().ok()?))
}

impl Drop for Claim {
    /// A child process that is just being started may share the file.
    fn drop(&mut self) {
        let _ = self.lock.get_mut().unlock();
    }
}

/// Makes the folder and locks it. A file system that has no locks gives no protection.
fn lock(folder: &Path) -> Result<File> {
    let open = || {
        File::options().read(true).write(true).create(true).truncate(false).open(folder.join(LOCK))
    };
    let file = fs::create_dir_all(folder).and_then(|()| open());
    let file = file.map_err(|cause| Error::output(folder, cause))?;
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => {
            return Err(Error::output(folder, "another run is using it"));
        }
        Err(TryLockError::Error(cause)) => {
            tracing::warn!("could not lock {}: {cause}", folder.display())
        }
        Ok(()) => {}
    }
    Ok(file)
}

impl Claim {
    /// It also finishes a save that a kill has interrupted.
    pub(super) fn new(folder: &Path) -> Result<Self> {
        let claim = Self {
            folder: folder.to_owned(),
            lock: Mutex::new(lock(folder)?),
            latest: Mutex::default(),
        };
        move_into_place(folder).map_err(|cause| Error::output(folder, cause)).map(|()| claim)
    }

    pub(super) fn folder(&self) -> &Path {
        &self.folder
    }

    /// Whether this is a restart of the run that was last let in, which has left all that is there.
    pub(super) fn is_restarted(&self) -> bool {
        let mut name = String::new();
        let read = (&*self.lock.lock()).take(1024).read_to_string(&mut name);
        read.is_ok() && launcher::is_restart() && launcher::is_this_run(&name)
    }

    /// Records that this run has been let in.
    pub(super) fn sign(&self) -> Result<()> {
        let file = self.lock.lock();
        let signed =
            file.set_len(0).and_then(|()| file.write_all_at(launcher::run_name().as_bytes(), 0));
        signed.map_err(|cause| Error::output(&self.folder, cause))
    }

    pub(super) fn note_checkpoint(&self, checkpoint: &Path) {
        *self.latest.lock() = stamp(checkpoint);
    }

    /// Checks before a write that the folder is still this run's. One that has been removed is made again,
    /// unless another run has done that.
    pub(super) fn renew(&self) -> Result<()> {
        let (failed, mut held) = (|cause| Error::output(&self.folder, cause), self.lock.lock());
        let own = held.metadata();
        match fs::metadata(self.folder.join(LOCK)) {
            Ok(there)
                if own.is_ok_and(|own| (own.dev(), own.ino()) == (there.dev(), there.ino())) =>
            {
                Ok(())
            }
            Ok(_) => {
                Err(Error::output(&self.folder, "it has been removed, and is now another run's"))
            }
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => {
                let has_model = model_files(&self.folder).is_ok_and(|files| !files.is_empty());
                // If only the lock was removed, the newest checkpoint is still the one that this run has saved.
                let latest = resume::checkpoints(&self.folder).latest()?;
                let is_own =
                    latest.is_some() && latest.as_deref().and_then(stamp) == *self.latest.lock();
                if !is_own && (has_model || latest.is_some()) {
                    return Err(Error::output(
                        &self.folder,
                        "it has been removed, and is now another run's",
                    ));
                }
                tracing::warn!("{} has been removed, and is made again", self.folder.display());
                *held = lock(&self.folder)?;
                drop(held);
                self.sign()
            }
            Err(cause) => Err(failed(cause)),
        }
    }

    /// A folder for the files of a model, which is removed unless it is [committed](Self::commit).
    pub(super) fn stage(&self) -> Result<TempDir> {
        self.renew()?;
        let staging = tempfile::Builder::new().prefix(STAGING).tempdir_in(&self.folder);
        staging.map_err(|cause| Error::output(&self.folder, cause))
    }

    /// Replaces the model with the staged one, whose files must be on the disk. One rename decides which of
    /// the two the folder has.
    pub(super) fn commit(&self, staging: TempDir) -> Result<()> {
        self.renew()?;
        let commit = || {
            sync(staging.path())?;
            fs::rename(staging.path(), self.folder.join(WHOLE))?;
            sync(&self.folder)?;
            move_into_place(&self.folder)
        };
        commit().map_err(|cause| Error::output(&self.folder, cause))
    }
}

fn sync(folder: &Path) -> io::Result<()> {
    File::open(folder)?.sync_all()
}

fn names_in(folder: &Path) -> io::Result<Vec<String>> {
    fs::read_dir(folder)?
        .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()))
        .collect()
}

/// The files of the model in `folder`. The config comes first, and the index after the shards that it names.
fn model_files(folder: &Path) -> io::Result<Vec<String>> {
    let is_shard = |name: &String| {
        name.starts_with("model-") && name.contains("-of-") && name.ends_with(".safetensors")
    };
    let indexed = shard_names(&folder.join(INDEX_FILE)).unwrap_or_default();
    let shards = names_in(folder)?.into_iter().filter(is_shard);
    let shards = shards.chain(indexed.into_iter().filter(|name| name.ends_with(".safetensors")));
    let others = WEIGHTS
        .into_iter()
        .chain([INDEX_FILE, TOKENIZER_FILE, GENERATION_FILE])
        .chain(TOKENIZER_COMPANIONS);
    let all = CONFIGS.map(str::to_owned).into_iter().chain(shards).chain(others.map(str::to_owned));
    Ok(all.filter(|name| folder.join(name).symlink_metadata().is_ok()).collect())
}

/// Moves a committed model's files into `folder`, from wherever an earlier try has stopped. Meanwhile the
/// folder has no config, so that nothing loads a mix of two models.
fn move_into_place(folder: &Path) -> io::Result<()> {
    let whole = folder.join(WHOLE);
    if !whole.exists() {
        return Ok(());
    }
    let move_in =
        |name: &str| fs::rename(whole.join(name), folder.join(name)).and_then(|()| sync(folder));
    // The weights move first, so while they are here, all in the folder is of the old model.
    if let Some(weights) = WEIGHTS.into_iter().find(|name| whole.join(name).exists()) {
        while let Some(old) = model_files(folder)?.first() {
            fs::remove_file(folder.join(old))?;
        }
        sync(folder).and_then(|()| move_in(weights))?;
    }
    // The folder of further templates may be there already, with some that are the user's.
    if let Some((templates, _)) =
        TOOL_USE_FILE.split_once('/').filter(|it| whole.join(it.0).exists())
    {
        if whole.join(TOOL_USE_FILE).exists() {
            fs::create_dir_all(folder.join(templates))?;
            move_in(TOOL_USE_FILE).and_then(|()| sync(&folder.join(templates)))?;
        }
        fs::remove_dir(whole.join(templates))?;
    }
    let mut rest = names_in(&whole)?;
    rest.sort_by_key(|name| CONFIGS.contains(&name.as_str()));
    rest.iter().try_for_each(|name| move_in(name))?;
    fs::remove_dir(&whole)?;
    // The folder itself may be new. Its parent may be one that this user cannot open.
    File::open(folder.join("..")).map_or(Ok(()), |parent| parent.sync_all())
}

/// Makes sure, before any training, that a model can be saved and replaces nothing unasked.
pub(super) fn check_model(folder: &Path, overwrite: bool, advice: &str) -> Result<()> {
    let failed = |cause| Error::output(folder, cause);
    let files = model_files(folder).map_err(failed)?;
    let shown = files.iter().find(|name| WEIGHTS.contains(&name.as_str())).or(files.first());
    if let Some(file) = shown.filter(|_| !overwrite) {
        return Err(Error::output(folder, format!("it has a {file}; {advice}")));
    }
    // A run that was killed while it saved has left these.
    for left in names_in(folder).map_err(failed)?.iter().filter(|name| name.starts_with(STAGING)) {
        was_removed(&folder.join(left), fs::remove_dir_all(folder.join(left)));
    }
    tempfile::tempfile_in(folder).map(drop).map_err(failed)
}
