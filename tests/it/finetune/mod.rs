//! The models and data that people bring, on clusters that preempt them.

mod data;
mod families;
mod files;
mod hub;
mod lost_work;
mod preemption;
mod rows;
mod starts;
mod templates;

use std::path::PathBuf;

use tempfile::TempDir;

use crate::support::processes::{Ended, Process};

/// A model whose tokens are bytes.
const FRESH: &str =
    "model.path=none model.hidden_size=8 model.num_hidden_layers=1 model.num_attention_heads=2";

fn write(folder: &TempDir, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
    let path = folder.path().join(name);
    std::fs::write(&path, content).map(|()| path).unwrap()
}

/// `rankwise train --show-rows 3` among the sample inputs, with overrides that spaces separate.
fn show_rows(settings: &str) -> Ended {
    let mut command = crate::cli::rankwise(&["train", "train.toml", "--show-rows=3"]);
    command.args(settings.split_whitespace().map(|it| format!("--set={it}")));
    Process::start(command.current_dir(crate::support::data("inputs"))).end()
}
