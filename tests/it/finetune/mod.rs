//! The models and data that people bring, on clusters that preempt them.

mod data;
mod families;
mod lost_work;
mod preemption;
mod rows;
mod starts;

use std::path::PathBuf;

use tempfile::TempDir;

/// A model whose tokens are bytes.
const FRESH: &str =
    "model.path=none model.hidden_size=8 model.num_hidden_layers=1 model.num_attention_heads=2";

fn write(folder: &TempDir, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
    let path = folder.path().join(name);
    std::fs::write(&path, content).map(|()| path).unwrap()
}
