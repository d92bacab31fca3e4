//! The checkpoint with the lowest evaluation loss.

use std::path::Path;
use std::{fs, io};

use serde::{Deserialize, Serialize};

/// Beside the checkpoints.
const LINK: &str = "best";

/// Checkpoints hold this.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Best {
    pub(super) eval_loss: f64,
    /// The digest of the data that the loss is of.
    pub(super) data: u64,
    /// The name of its folder. Within that checkpoint itself, it is `None`.
    pub(super) checkpoint: Option<String>,
}

impl Best {
    /// As the checkpoint in this folder holds it.
    pub(super) fn found_in(self, checkpoint: &Path) -> Self {
        let own = || Some(checkpoint.canonicalize().ok()?.file_name()?.to_str()?.to_owned());
        Self { checkpoint: self.checkpoint.or_else(own), ..self }
    }
}

/// Has the link in a folder of checkpoints point to the best one, or removes it.
pub(super) fn link(folder: &Path, best: Option<&Best>) {
    let (link, name) = (folder.join(LINK), best.and_then(|it| it.checkpoint.as_deref()));
    let replace = || -> io::Result<()> {
        if link.read_link().ok().as_deref() == name.map(Path::new) {
            return Ok(());
        }
        if link.is_symlink() {
            fs::remove_file(&link)?;
        }
        name.map_or(Ok(()), |name| std::os::unix::fs::symlink(name, &link))
    };
    if let Err(cause) = replace() {
        tracing::warn!(
            "could not point {} to {}: {cause}",
            link.display(),
            name.unwrap_or("nothing")
        );
    }
}
