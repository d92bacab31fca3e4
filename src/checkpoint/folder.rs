//! The checkpoints in a folder. One gets its name only once it is whole, and loses it before it goes.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use rankwise_engine::error;

use crate::Result;

const PREFIX: &str = "checkpoint-";
const DRAFT: &str = "partial";

/// Each entry whose name is the prefix, a number and `suffix`, by that number.
fn numbered(folder: &Path, suffix: &str) -> io::Result<Vec<(u64, PathBuf)>> {
    let entries = match fs::read_dir(folder) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries?.collect::<io::Result<Vec<_>>>()?,
    };
    let number = |entry: &fs::DirEntry| {
        let number =
            entry.file_name().to_str()?.strip_prefix(PREFIX)?.strip_suffix(suffix)?.parse();
        Some((number.ok()?, entry.path()))
    };
    let mut found = Vec::from_iter(entries.iter().filter_map(number));
    found.sort();
    Ok(found)
}

/// The whole ones, oldest first.
pub(super) fn list(folder: &Path) -> Result<Vec<(u64, PathBuf)>> {
    numbered(folder, "").map_err(|cause| error::checkpoint(folder, cause))
}

pub(super) fn name(number: u64) -> String {
    format!("{PREFIX}{number:06}")
}

pub(super) fn draft_of(checkpoint: &Path) -> PathBuf {
    checkpoint.with_extension(DRAFT)
}

/// Clears away what interrupted saves have left, makes the next one's draft, and gives its number.
pub(super) fn begin(folder: &Path, mut after_each_file: impl FnMut()) -> Result<u64> {
    let last = list(folder)?.last().map_or(0, |(last, _)| *last);
    let mut make = || {
        let drafts = numbered(folder, &format!(".{DRAFT}"))?.into_iter();
        let stuck =
            drafts.filter(|(_, draft)| !was_removed(draft, remove(draft, &mut after_each_file)));
        let number = stuck.fold(last, |last, (number, _)| last.max(number)).saturating_add(1);
        fs::create_dir_all(draft_of(&folder.join(name(number)))).map(|()| number)
    };
    make().map_err(|cause: io::Error| error::checkpoint(folder, cause))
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
pub(super) fn commit(checkpoint: &Path, folder: &Path) -> Result<()> {
    let rename = || {
        File::open(draft_of(checkpoint))?.sync_all()?;
        fs::rename(draft_of(checkpoint), checkpoint)?;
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
        let draft = draft_of(&old);
        was_removed(
            &old,
            fs::rename(&old, &draft).and_then(|()| remove(&draft, &mut after_each_file)),
        );
    }
    Ok(())
}
