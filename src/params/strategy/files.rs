//! A strategy's file, in the format that its name says.

use std::path::Path;

use rankwise_engine::error;

use super::Strategy;
use crate::config::read_at_most;
use crate::{Error, Result};

/// About 200,000 parts fit.
const MAX_BYTES: usize = 16 << 20;

impl Strategy {
    /// Reads a strategy file of at most 16 MiB: as TOML if its name ends in `.toml`, and otherwise as AutoDist's binary
    /// protobuf. Protobuf's text and JSON forms are refused.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        let read = |path| {
            let is_toml = is_toml(path)?;
            let bytes = read_at_most(path, MAX_BYTES as u64).map_err(error::strategy)?;
            if !is_toml {
                return Self::decode(&bytes);
            }
            let text = str::from_utf8(&bytes);
            Self::from_toml(
                text.map_err(|cause| error::strategy(format!("it is not UTF-8: {cause}")))?,
            )
        };
        read(path.as_ref()).map_err(|error| locate(error, Some(path.as_ref())))
    }

    /// Writes the strategy in the format that [`from_file`](Self::from_file) expects for this file name. An existing
    /// file is replaced only once the new one is complete.
    pub fn to_file(&self, path: impl AsRef<Path>) -> Result<()> {
        let write = |path: &Path| {
            let bytes = if is_toml(path)? { self.to_toml().into_bytes() } else { self.encode()? };
            if bytes.len() > MAX_BYTES {
                return Err(error::strategy("it has too many parts for a file of 16 MiB"));
            }
            let draft = path.with_added_extension(format!("{}.tmp", std::process::id()));
            let written =
                std::fs::write(&draft, bytes).and_then(|()| std::fs::rename(&draft, path));
            written.inspect_err(|_| drop(std::fs::remove_file(&draft))).map_err(error::strategy)
        };
        write(path.as_ref()).map_err(|error| locate(error, Some(path.as_ref())))
    }
}

fn is_toml(path: &Path) -> Result<bool> {
    let is = |name| path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case(name));
    if ["txtpb", "pbtxt", "textproto", "json"].into_iter().any(is) {
        return Err(error::strategy("the formats are binary protobuf (.pb) and TOML (.toml)"));
    }
    Ok(is("toml"))
}

/// Has an error name its file.
pub(super) fn locate(mut error: Error, path: Option<&Path>) -> Error {
    if let Error::Strategy { file, .. } = &mut error {
        *file = path.map(|path| path.display().to_string());
    }
    error
}
