//! A run's output folder: who may write in it, and how a model there is replaced as a whole.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use parking_lot::Mutex;
use rankwise_engine::error;
use tempfile::TempDir;

use super::models::lora::{ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE};
use super::source::{
    CONFIG_FILE, GENERATION_FILE, TOKENIZER_COMPANIONS, TOKENIZER_FILE, TOOL_USE_FILE,
};
use super::{Error, Result, launcher, resume};
use crate::checkpoint::pretrained::{INDEX_FILE, WEIGHTS_FILE, shard_names};
use crate::checkpoint::was_removed;

/// NFS locks files for all hosts, but folders only for one. It holds the name of the last run that was let in,
/// and on a second line an elastic job's [`Leadership`].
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
    leadership: Option<Leadership>,
    /// The [`stamp`] of the last checkpoint that this run has saved.
    latest: Mutex<Option<(u64, SystemTime)>>,
}

/// Who leads an elastic job. The leader of a later view may take the claim over.
#[derive(Clone, Copy)]
pub(super) struct Leadership {
    pub(super) job: u64,
    pub(super) epoch: u64,
}

/// What tells a folder from a copy of it.
fn stamp(folder: &Path) -> Option<(u64, SystemTime)> {
    let found = folder.metadata().ok()?;
    Some((found.ino(), found.modified().ok()?))
}

fn is_same_file(file: &File, other: &fs::Metadata) -> bool {
    file.metadata().is_ok_and(|own| (own.dev(), own.ino()) == (other.dev(), other.ino()))
}

impl Drop for Claim {
    /// A child process that is just being started may share the file.
    fn drop(&mut self) {
        let _ = self.lock.get_mut().unlock();
    }
}

fn signature(leadership: Option<Leadership>) -> String {
    launcher::run_name()
        + &leadership.map(|it| format!("\n{} {}", it.job, it.epoch)).unwrap_or_default()
}

fn read_signature(lock: &File) -> io::Result<String> {
    let mut bytes = [0; 1024];
    lock.read_at(&mut bytes, 0).map(|len| String::from_utf8_lossy(&bytes[..len]).into_owned())
}

/// The view in which the lock was taken, if that is one of this job.
fn epoch_of(lock: &File, job: u64) -> Option<u64> {
    let signature = read_signature(lock).ok()?;
    signature.rsplit_once('\n')?.1.strip_prefix(&format!("{job} "))?.parse().ok()
}

/// Checks that this rank sees the folder that its job has claimed.
pub(super) fn check_owner(folder: &Path, job: u64) -> Result<()> {
    match File::open(folder.join(LOCK)).is_ok_and(|lock| epoch_of(&lock, job).is_some()) {
        true => Ok(()),
        false => {
            Err(Error::output(folder, "all ranks must see one folder, and this is not the job's"))
        }
    }
}

/// Does as [`check_owner`], but a folder that has been removed may be made again.
pub(super) fn check_not_taken(folder: &Path, job: u64) -> Result<()> {
    if folder.join(LOCK).exists() { check_owner(folder, job) } else { Ok(()) }
}

/// Makes the folder and locks it. A file system that has no locks gives no protection.
fn lock(folder: &Path, leadership: Option<Leadership>) -> Result<File> {
    let open = || {
        File::options().read(true).write(true).create(true).truncate(false).open(folder.join(LOCK))
    };
    let failed = |cause| Error::output(folder, cause);
    let file = fs::create_dir_all(folder).and_then(|()| open()).map_err(failed)?;
    let locked = file.try_lock();
    if let Some((own, epoch)) = leadership.and_then(|own| Some((own, epoch_of(&file, own.job)?))) {
        // A lock that nobody holds may be that of an earlier simulation with the same seed.
        return match epoch <= own.epoch || locked.is_ok() {
            true => take_over(folder, own).map_err(failed),
            false => Err(error::regroup("the others went on without this rank").into()),
        };
    }
    match locked {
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

/// Replaces the lock of an earlier leader, which may only be stopped and still hold it. That rank then finds
/// another file there, and what it was writing gone.
fn take_over(folder: &Path, leadership: Leadership) -> io::Result<File> {
    let draft = folder.join(LOCK).with_extension(format!("{}.partial", leadership.epoch));
    let file = File::options().read(true).write(true).create(true).truncate(true).open(&draft)?;
    // The first leader has warned if there are no locks.
    let _ = file.try_lock();
    file.write_all_at(signature(Some(leadership)).as_bytes(), 0)?;
    fs::rename(draft, folder.join(LOCK))?;
    remove_staging(folder)?;
    let removed = resume::checkpoints(folder).in_view(Some(leadership.epoch)).remove_drafts();
    removed.map_err(io::Error::other).map(|()| file)
}

fn remove_staging(folder: &Path) -> io::Result<()> {
    for left in names_in(folder)?.iter().filter(|name| name.starts_with(STAGING)) {
        was_removed(&folder.join(left), fs::remove_dir_all(folder.join(left)));
    }
    Ok(())
}

impl Claim {
    /// It also finishes a save that a kill has interrupted. An elastic job's leader takes over from an earlier one.
    pub(super) fn new(folder: &Path, leadership: Option<Leadership>) -> Result<Self> {
        let lock = Mutex::new(lock(folder, leadership)?);
        let claim = Self { folder: folder.to_owned(), lock, leadership, latest: Mutex::default() };
        move_into_place(folder).map_err(|cause| Error::output(folder, cause)).map(|()| claim)
    }

    /// Whether a later leader of its job has taken it over.
    pub(super) fn is_superseded(&self) -> bool {
        let is_other = |there| !is_same_file(&self.lock.lock(), &there);
        self.leadership.is_some() && fs::metadata(self.folder.join(LOCK)).is_ok_and(is_other)
    }

    pub(super) fn folder(&self) -> &Path {
        &self.folder
    }

    /// Whether this is a restart of the run that was last let in, which has left all that is there.
    pub(super) fn is_restarted(&self) -> bool {
        let signature = read_signature(&self.lock.lock()).unwrap_or_default();
        launcher::is_restart()
            && launcher::is_this_run(signature.lines().next().unwrap_or_default())
    }

    /// Records that this run has been let in.
    pub(super) fn sign(&self) -> Result<()> {
        let file = self.lock.lock();
        // A joiner may be reading it.
        if self.leadership.is_some_and(|own| epoch_of(&file, own.job).is_some()) {
            return Ok(());
        }
        let signed = file
            .set_len(0)
            .and_then(|()| file.write_all_at(signature(self.leadership).as_bytes(), 0));
        signed.map_err(|cause| Error::output(&self.folder, cause))
    }

    pub(super) fn note_checkpoint(&self, checkpoint: &Path) {
        *self.latest.lock() = stamp(checkpoint);
    }

    /// Checks before a write that the folder is still this run's. One that has been removed is made again,
    /// unless another run has done that.
    pub(super) fn renew(&self) -> Result<()> {
        let (failed, mut held) = (|cause| Error::output(&self.folder, cause), self.lock.lock());
        match fs::metadata(self.folder.join(LOCK)) {
            Ok(there) if is_same_file(&held, &there) => Ok(()),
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
                *held = lock(&self.folder, None)?;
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
            // A later leader may have finished this while this rank was stopped.
            whole.join(weights).metadata()?;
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
    remove_staging(folder).map_err(failed)?;
    tempfile::tempfile_in(folder).map(drop).map_err(failed)
}
