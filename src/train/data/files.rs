//! Which files a path stands for: itself, those that a pattern matches, or one split of a folder.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::formats::{Format, Name};
use super::splits::{self, Split};
use super::{Result, problem};

/// Links may form a circle.
const MAX_DEPTH: usize = 4;
/// What the names of text files that describe a data set begin with.
const DOCUMENTS: [&str; 5] = ["readme", "license", "licence", "changelog", "requirements"];
/// The stems of the JSON files that `datasets` keeps beside the data.
const METADATA: [&str; 4] = ["dataset_info", "dataset_infos", "dataset_dict", "state"];

pub(super) struct DataFile {
    pub(super) path: PathBuf,
    /// Whether it is a JSON or CSV file that merely lies in a folder, as settings and notes do too.
    pub(super) may_hold_no_rows: bool,
}

impl DataFile {
    fn named(path: PathBuf) -> Self {
        Self { path, may_hold_no_rows: false }
    }
}

/// The files at `paths`, without those that are also among the `excluded`.
pub(super) fn find(
    paths: &[PathBuf],
    split: Split,
    excluded: &[&Path],
    warnings: &mut Vec<String>,
) -> Result<Vec<DataFile>> {
    let mut files = Vec::new();
    for path in paths {
        files.extend(files_at(path, split, warnings)?);
    }
    let identity = |path: &Path| path.metadata().ok().map(|it| (it.dev(), it.ino()));
    let excluded = BTreeSet::from_iter(excluded.iter().filter_map(|path| identity(path)));
    let is_excluded =
        |file: &mut DataFile| identity(&file.path).is_some_and(|it| excluded.contains(&it));
    let held_out = Vec::from_iter(files.extract_if(.., is_excluded));
    for DataFile { path, .. } in held_out {
        if files.is_empty() {
            let what = "it is also in data.eval_path, which leaves nothing to train on";
            return Err(problem(&path, None, what));
        }
        warnings
            .push(format!("{} is not trained on, since it is in data.eval_path", path.display()));
    }
    Ok(files)
}

fn files_at(path: &Path, split: Split, warnings: &mut Vec<String>) -> Result<Vec<DataFile>> {
    match path.metadata() {
        Ok(it) if it.is_file() => Ok(vec![DataFile::named(path.to_owned())]),
        Ok(it) if it.is_dir() => in_folder(path, split, warnings),
        Ok(_) => {
            Err(problem(path, None, "it must be a file or a folder, since it is read many times"))
        }
        Err(error) => {
            let Some(pattern) = pattern(path) else { return Err(problem(path, None, error)) };
            let (folders, mut files): (Vec<_>, Vec<_>) = matches(&pattern)
                .map_err(|error| problem(path, None, error))?
                .into_iter()
                .partition(|it| it.is_dir());
            let descriptions = Vec::from_iter(files.extract_if(.., |it| is_description(it)));
            warn_of_skipped(&descriptions, warnings);
            let names = || files.iter().filter_map(|it| it.file_name()).map(Path::new);
            let other = names().find(|it| splits::is_of_another(it, split));
            if let Some(other) = other.filter(|_| names().any(|it| splits::is_of(it, split))) {
                warnings.push(format!(
                    "{} also matches {}, which seems to be of another split",
                    path.display(),
                    other.display()
                ));
            }
            let paths = if files.is_empty() { folders } else { files };
            if paths.is_empty() {
                return Err(problem(path, None, "no data file matches this pattern"));
            }
            find(&paths, split, &[], warnings)
        }
    }
}

/// The folders of the path that exist are meant as they are written.
fn pattern(path: &Path) -> Option<String> {
    let folder = path.ancestors().find(|it| it.exists()).unwrap_or(Path::new(""));
    let rest =
        path.strip_prefix(folder).ok()?.to_str().filter(|it| it.contains(['*', '?', '[']))?;
    Some(Path::new(&glob::Pattern::escape(folder.to_str()?)).join(rest).to_str()?.to_owned())
}

fn matches(pattern: &str) -> io::Result<Vec<PathBuf>> {
    let options =
        glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
    let all = glob::glob_with(pattern, options).map_err(io::Error::other)?;
    let all = all.collect::<Result<Vec<_>, _>>().map_err(io::Error::other)?;
    match all.iter().find(|path| !path.exists()) {
        Some(link) => Err(io::Error::other(format!("{} is a broken link", link.display()))),
        None => Ok(all),
    }
}

fn is_description(path: &Path) -> bool {
    let Name { stem, format, .. } = Name::of(path);
    match format {
        Some(Format::Json) => METADATA.contains(&stem.as_str()),
        Some(Format::Text) | None => DOCUMENTS
            .contains(&stem.split(|it: char| !it.is_alphabetic()).next().unwrap_or_default()),
        _ => crate::train::metrics::is_record(path),
    }
}

fn warn_of_skipped(skipped: &[PathBuf], warnings: &mut Vec<String>) {
    if let Some(first) = skipped.first() {
        let (count, first) = (skipped.len(), first.display());
        warnings.push(format!("skipped {count} of a data folder's entries, such as {first}"));
    }
}

fn in_folder(folder: &Path, split: Split, warnings: &mut Vec<String>) -> Result<Vec<DataFile>> {
    let mut all = Vec::new();
    walk(folder, 0, &mut all).map_err(|error| problem(folder, None, error))?;
    let is_data =
        |it: &&PathBuf| it.is_file() && Name::of(it).format.is_some() && !is_description(it);
    let candidates =
        Vec::from_iter(all.iter().filter(is_data).filter_map(|it| it.strip_prefix(folder).ok()));
    if candidates.is_empty() {
        return Err(problem(
            folder,
            None,
            format!("no file ends in one of {}, descriptions aside", Name::endings()),
        ));
    }
    let chosen = splits::choose(&candidates, split).map_err(|what| problem(folder, None, what))?;
    let files = chosen.paths.iter().map(|path| DataFile {
        path: folder.join(path),
        may_hold_no_rows: !chosen.is_named
            && matches!(Name::of(path).format, Some(Format::Json | Format::Csv)),
    });
    let files = Vec::from_iter(files);
    let taken = BTreeSet::from_iter(files.iter().map(|it| &it.path));
    // A data set is expected to have a description and other splits.
    let is_expected = |path: &Path| {
        let own = path.strip_prefix(folder).unwrap_or(path);
        chosen.is_named && (is_description(own) || splits::is_of_another(own, split))
    };
    let skipped = all.iter().filter(|path| !taken.contains(path) && !is_expected(path));
    warn_of_skipped(&Vec::from_iter(skipped.cloned()), warnings);
    Ok(files)
}

/// The entries of a folder by name, without hidden ones, such as the `._` twins that macOS leaves.
pub(super) fn entries(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut paths =
        fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    paths.retain(|it| !it.file_name().is_some_and(|it| it.as_encoded_bytes().starts_with(b".")));
    paths.sort();
    Ok(paths)
}

/// Adds all that is in a folder. A folder within it that is too deep or cannot be listed is one entry.
fn walk(folder: &Path, depth: usize, all: &mut Vec<PathBuf>) -> io::Result<()> {
    if let Some(saved) = saved_by_datasets(folder) {
        saved.iter().try_for_each(|file| match file.exists() {
            true => Ok(()),
            false => Err(io::Error::other(format!("{} is missing", file.display()))),
        })?;
        all.extend(saved);
        return Ok(());
    }
    for path in entries(folder)? {
        match depth < MAX_DEPTH && fs::read_dir(&path).is_ok() {
            true => walk(&path, depth + 1, all)?,
            false => all.push(path),
        }
    }
    Ok(())
}

/// The files that `save_to_disk` has written. Beside them may be those that `map` has cached since.
fn saved_by_datasets(folder: &Path) -> Option<Vec<PathBuf>> {
    let text = crate::config::read_at_most(&folder.join("state.json"), 16 << 20).ok()?;
    let state = serde_json::from_slice::<serde_json::Value>(&text).ok()?;
    let files = state["_data_files"].as_array()?.iter();
    files
        .map(|file| Some(folder.join(Path::new(file["filename"].as_str()?).file_name()?)))
        .collect()
}
