//! The lines of a file that is UTF-8 text.

use std::io::{BufRead, Read};
use std::path::Path;

use super::{Result, problem};

/// The most that a line or a row may have.
pub(super) const MAX_LINE_BYTES: u64 = 64 << 20;
pub(super) const TOO_LONG: &str = "it is longer than 64 MiB";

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
            Ok(read) if read as u64 > MAX_LINE_BYTES => return Err(at_line(&TOO_LONG)),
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
