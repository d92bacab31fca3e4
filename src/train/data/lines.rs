//! The data's files, and their lines.

use std::fs;
use std::io::{BufRead, Read};
use std::path::{Path, PathBuf};

use super::{Result, problem};

const MAX_LINE_BYTES: u64 = 64 << 20;
/// What is taken from a folder.
const IN_FOLDERS: [&str; 4] = ["txt", "md", "jsonl", "ndjson"];

fn has_extension(path: &Path, extensions: &[&str]) -> bool {
    path.extension()
        .is_some_and(|own| extensions.iter().any(|known| own.eq_ignore_ascii_case(known)))
}

pub(super) fn is_json(path: &Path) -> bool {
    has_extension(path, &["jsonl", "ndjson", "json"])
}

/// The file itself, or a folder's data files by name.
pub(super) fn files_at(path: &Path) -> Result<Vec<PathBuf>> {
    let metadata = path.metadata().map_err(|error| problem(path, None, error))?;
    if metadata.is_file() {
        return Ok(vec![path.to_owned()]);
    } else if !metadata.is_dir() {
        return Err(problem(
            path,
            None,
            "it must be a file or a folder, since it is read many times",
        ));
    }
    let list =
        || fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<_>>();
    let mut files: Vec<PathBuf> = list().map_err(|error| problem(path, None, error))?;
    // Such as the `._` twin that macOS leaves beside each file.
    files.retain(|it| !it.file_name().is_some_and(|it| it.as_encoded_bytes().starts_with(b".")));
    files.sort();
    let is_skipped = |file: &mut PathBuf| !file.is_file() || !has_extension(file, &IN_FOLDERS);
    let skipped: Vec<_> = files.extract_if(.., is_skipped).collect();
    if let Some(first) = skipped.first() {
        let (count, first) = (skipped.len(), first.display());
        tracing::warn!("skipped {count} entries of a data folder, such as {first}");
    }
    if files.is_empty() {
        return Err(problem(path, None, format!("no file ends in .{}", IN_FOLDERS.join(" or ."))));
    }
    Ok(files)
}

/// Calls `take` with each line's bytes and its text, from the line with the number `first` on.
pub(super) fn each_line(
    path: &Path,
    (mut reader, first): (impl BufRead, usize),
    mut take: impl FnMut(&[u8], &str) -> Result<(), String>,
) -> Result<()> {
    let mut bytes = Vec::new();
    for number in first.. {
        let at_line = |what: &dyn std::fmt::Display| problem(path, Some(number), what);
        bytes.clear();
        match (&mut reader).take(MAX_LINE_BYTES + 1).read_until(b'\n', &mut bytes) {
            Ok(0) => break,
            Ok(read) if read as u64 > MAX_LINE_BYTES => {
                return Err(at_line(&"it is longer than 64 MiB"));
            }
            read => read.map_err(|error| at_line(&error))?,
        };
        let line = str::from_utf8(&bytes).map_err(|_| at_line(&"it is not UTF-8"))?;
        if bytes.contains(&0) {
            return Err(at_line(&"it has a zero byte, so it is not UTF-8 text; it may be UTF-16"));
        }
        // Files that were joined keep their marks.
        let line = line.strip_prefix('\u{feff}').unwrap_or(line);
        take(&bytes, line).map_err(|what| at_line(&what))?;
    }
    Ok(())
}
