//! Where a pretrained model is, in a form that finds it again.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{Error, Result, hub, source};
use crate::config::{is_hub_name, is_revision};

/// Checkpoints hold this.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Origin {
    /// A folder, or else a name on the hub.
    #[serde(serialize_with = "as_text")]
    pub(super) path: PathBuf,
    pub(super) revision: Option<String>,
}

/// JSON has no other paths than UTF-8 ones, and such a path is no reason to lose a checkpoint.
fn as_text<S: serde::Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&path.to_string_lossy())
}

/// What may be fetched of a model on the hub.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Download {
    Nothing,
    AllButWeights,
    All,
}

impl Origin {
    pub(super) fn hub_name(&self) -> Option<&str> {
        self.path.to_str().filter(|name| !self.path.is_dir() && is_hub_name(name))
    }

    /// Its folder, and itself with an absolute path or with a commit.
    pub(super) fn find(&self, download: Download) -> Result<(PathBuf, Self)> {
        let (path, revision) = (&self.path, self.revision.as_deref());
        let Some(name) = self.hub_name() else {
            let absolute = std::path::absolute(path).ok().filter(|it| it.is_dir());
            let problem = "there is no such folder, and a name on the hub has the form owner/model";
            let absolute = absolute.ok_or_else(|| Error::model(path, problem))?;
            return Ok((path.clone(), Self { path: absolute, revision: None }));
        };
        if let Some(revision) = revision.filter(|it| !is_revision(it)) {
            return Err(Error::model(name, format!("{revision:.100?} is no name of a revision")));
        }
        let check = |config: &Path| source::read_config(config).map(drop);
        let snapshot = match download {
            Download::Nothing => {
                hub::cached(name, revision).ok_or_else(|| Error::model(name, "it is not cached"))?
            }
            _ => hub::fetch(name, revision, download == Download::All, check)?,
        };
        let commit = snapshot.file_name().map(|it| it.to_string_lossy().into_owned());
        Ok((snapshot, Self { path: path.clone(), revision: commit }))
    }
}
