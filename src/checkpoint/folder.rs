//! The checkpoints in a folder. One gets its name only once it is whole, and loses it before it goes.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use rankwise_engine::error;

use crate::Result;

const PREFIX: &str = "checkpoint-";
const DRAFT: &str = "partial";

/// Each entry whose name is the prefix and a number, with what follows a dot after that, by its number.
fn numbered(folder: &Path) -> io::Result<Vec<(u64, Option<String>, PathBuf)>> {
    let entries = match fs::read_dir(folder) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries?.collect::<io::Result<Vec<_>>>()?,
    };
    let number = |entry: &fs::DirEntry| {
        let name = entry.file_name();
        let mut parts = name.to_str()?.strip_prefix(PREFIX)?.splitn(2, '.');
        Some((parts.next()?.parse().ok()?, parts.next().map(str::to_owned), entry.path()))
    };
    let mut found = Vec::from_iter(entries.iter().filter_map(number));
    found.sort();
    Ok(found)
}

/// The whole ones, oldest first.
pub(super) fn list(folder: &Path) -> Result<Vec<(u64, PathBuf)>> {
    let all = numbered(folder).map_err(|cause| error::checkpoint(folder, cause))?.into_iter();
    Ok(all.filter(|(_, rest, _)| rest.is_none()).map(|(number, _, path)| (number, path)).collect())
}

pub(super) fn name(number: u64) -> String {
    format!("{PREFIX}{number:06}")
}

pub(super) fn draft_of(checkpoint: &Path, epoch: Option<u64>) -> PathBuf {
    checkpoint.with_extension(epoch.map_or(DRAFT.to_owned(), |epoch| format!("{epoch}.{DRAFT}")))
}

/// Clears away what interrupted saves have left, makes the next one's draft, and gives its number.
pub(super) fn begin(
    folder: &Path,
    epoch: Option<u64>,
    after_each_file: impl FnMut(),
) -> Result<u64> {
    let last = list(folder)?.last().map_or(0, |(last, _)| *last);
    let make = || {
        let number = remove_drafts(folder, epoch, after_each_file)?.max(last).saturating_add(1);
        fs::create_dir_all(draft_of(&folder.join(name(number)), epoch)).map(|()| number)
    };
    make().map_err(|cause: io::Error| error::checkpoint(folder, cause))
}

/// Removes all drafts but those of views after `epoch`. It gives the highest number of one that stays, or 0.
pub(super) fn remove_drafts(
    folder: &Path,
    epoch: Option<u64>,
    mut after_each_file: impl FnMut(),
) -> io::Result<u64> {
    let mut highest = 0;
    for (number, rest, draft) in numbered(folder)? {
        let view = match rest.as_deref().and_then(|rest| rest.strip_suffix(DRAFT)) {
            Some("") => Some(0),
            view => view.and_then(|it| it.strip_suffix('.')?.parse::<u64>().ok()),
        };
        let Some(view) = view else { continue };
        if epoch.is_some_and(|epoch| view > epoch)
            || !was_removed(&draft, remove(&draft, &mut after_each_file))
        {
            highest = number;
        }
    }
    Ok(highest)
}

/// Removes a draft, which may take long.
fn remove(draft: &Path, mut after_each_file: impl FnMut()) -> io::Result<()> {
    // What a link points to is not ours.
    for entry in fs::read_dir(draft).into_iter().flatten().flatten().filter(|_| !draft.is_symlink())
    {
        // What is left gives its error below.
        let _ = fs::remove_file(entry.path());
        after_each_file();
    }
    fs::remove_dir_all(draft)
}

/// Something old that stays only takes up room, so that is a warning and no reason to lose a save.
pub(crate) fn was_removed(path: &Path, removal: io::Result<()>) -> bool {
    removal
        .inspect_err(|cause| tracing::warn!("could not remove {}: {cause}", path.display()))
        .is_ok()
}

/// Gives a draft its name.
pub(super) fn commit(draft: &Path, checkpoint: &Path, folder: &Path) -> Result<()> {
    let rename = || {
        File::open(draft)?.sync_all()?;
        fs::rename(draft, checkpoint)?;
        // The folder itself may be new.
        let parent = folder.parent().filter(|parent| parent.is_dir());
        [folder].into_iter().chain(parent).try_for_each(|it| File::open(it)?.sync_all())
    };
    rename().map_err(|cause: io::Error| error::checkpoint(checkpoint, cause))
}

/// Removes all but the newest `kept`, and the `spared` one.
pub(super) fn prune(
    folder: &Path,
    kept: usize,
    spared: Option<&Path>,
    mut after_each_file: impl FnMut(),
) -> Result<()> {
    let older = list(folder)?.into_iter().rev().skip(kept);
    for (_, old) in older.filter(|(_, path)| Some(&**path) != spared) {
        let draft = draft_of(&old, None);
        was_removed(
            &old,
            fs::rename(&old, &draft).and_then(|()| remove(&draft, &mut after_each_file)),
        );
    }
    Ok(())
}
