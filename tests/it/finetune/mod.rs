//! The models and data that people bring, on clusters that preempt them.

mod data;
mod families;
mod files;
pub(crate) mod generate;
mod habits;
mod hub;
pub(crate) mod lora;
mod lost_work;
mod preemption;
mod record;
mod rows;
mod starts;
mod templates;

use std::collections::HashMap;
use std::path::{Path, PathBuf};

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
    show_rows_with(&[], settings)
}

fn show_rows_with(flags: &[&str], settings: &str) -> Ended {
    let mut command =
        crate::cli::rankwise(&[&["train", "train.toml", "--show-rows=3"], flags].concat());
    command.args(settings.split_whitespace().map(|it| format!("--set={it}")));
    Process::start(command.current_dir(crate::support::data("inputs"))).end()
}

fn weights_in(folder: &Path, file: &str) -> HashMap<String, candle_core::Tensor> {
    candle_core::safetensors::load(folder.join(file), &candle_core::Device::Cpu).unwrap()
}

/// A file with the rows that the reference run trains on after so many `steps`.
pub(crate) fn batch_file(folder: &TempDir, steps: usize) -> PathBuf {
    let rows = std::fs::read_to_string(crate::support::data("tiny-llama/data.jsonl")).unwrap();
    write(
        folder,
        "batch.jsonl",
        Vec::from_iter(rows.lines().cycle().skip(12 * steps).take(12)).join("\n"),
    )
}
