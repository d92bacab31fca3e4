//! The list of what a checkpoint holds, and where.

use std::collections::BTreeMap;
use std::path::Path;

use rankwise_engine::error;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::tensors::{Extent, Writer};
use crate::config::read_at_most;
use crate::{Result, Slice};

pub(super) const FILE: &str = "manifest.json";
const VERSION: u64 = 1;
const MAX_BYTES: u64 = 1 << 30;

pub(super) const WEIGHTS: &str = "weights";
pub(super) const RESIDUALS: [&str; 2] = ["residuals-own", "residuals-summed"];
pub(super) const USER: &str = "user";

/// The roles of a [`Part`](super::Part)'s arrays.
pub(super) fn roles(moments: usize) -> Vec<String> {
    [WEIGHTS.to_owned()].into_iter().chain((1..=moments).map(|it| format!("moment{it}"))).collect()
}

pub(super) fn file_name(role: &str, rank: usize) -> String {
    format!("{role}-{rank}.{}", if role == USER { "bin" } else { "safetensors" })
}

#[derive(Serialize, Deserialize)]
pub(super) struct Manifest {
    pub(super) optimizer: String,
    pub(super) moments: usize,
    pub(super) shapes: BTreeMap<String, Vec<usize>>,
    pub(super) ranks: Vec<RankRecord>,
    /// If it is above 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) tp_size: Option<usize>,
}

/// What one rank has written.
#[derive(Serialize, Deserialize)]
pub(super) struct RankRecord {
    pub(super) step: u64,
    pub(super) data_position: u64,
    /// For each variable that it has a range of, where that starts and how often it was updated.
    pub(super) ranges: BTreeMap<String, RangeRecord>,
    /// By role.
    pub(super) files: BTreeMap<String, FileRecord>,
    /// The variables that it held a slice of. Its ranges are within those.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) slices: BTreeMap<String, Slice>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct RangeRecord {
    pub(super) start: usize,
    pub(super) len: usize,
    pub(super) updates: u64,
}

#[derive(Serialize, Deserialize)]
pub(super) struct FileRecord {
    pub(super) bytes: u64,
    /// All of the user's file.
    pub(super) header: Extent,
    pub(super) tensors: BTreeMap<String, Extent>,
}

impl Manifest {
    /// Of its compact JSON, with the keys in the order of the fields above.
    pub(super) fn checksum(&self) -> u32 {
        crc32fast::hash(&serde_json::to_vec(self).unwrap_or_default())
    }

    pub(super) fn write(&self, folder: &Path) -> Result<()> {
        let (path, text) = (
            folder.join(FILE),
            json!({"version": VERSION, "crc32": self.checksum(), "contents": self}),
        );
        let write = || {
            let mut writer = Writer::raw(&path)?;
            writer.append(format!("{text}\n").as_bytes())?;
            writer.finish()
        };
        write().map(drop).map_err(|cause| error::checkpoint(&path, cause))
    }

    pub(super) fn read(folder: &Path) -> Result<Self> {
        let path = folder.join(FILE);
        let read = || {
            let damaged = |cause: serde_json::Error| format!("it is damaged: {cause}");
            let mut outer: Value =
                serde_json::from_slice(&read_at_most(&path, MAX_BYTES)?).map_err(damaged)?;
            if outer["version"] != VERSION {
                return Err(format!(
                    "its version is {:.20}, and this build reads {VERSION}",
                    outer["version"].to_string()
                ));
            }
            let manifest: Self =
                serde_json::from_value(outer["contents"].take()).map_err(damaged)?;
            match outer["crc32"] == manifest.checksum() && !manifest.ranks.is_empty() {
                true => Ok(manifest),
                false => Err("it is damaged: its checksum is wrong".to_owned()),
            }
        };
        read().map_err(|problem| error::checkpoint(&path, problem))
    }

    /// Checks that every file is there at its full size.
    pub(super) fn check_files(&self, folder: &Path) -> Result<()> {
        for (rank, record) in self.ranks.iter().enumerate() {
            for (role, FileRecord { bytes, .. }) in &record.files {
                let path = folder.join(file_name(role, rank));
                let found = path.metadata().map_err(|cause| error::checkpoint(&path, cause))?.len();
                if found != *bytes {
                    return Err(error::checkpoint(
                        &path,
                        format!("it is damaged: it has {found} of {bytes} bytes"),
                    ));
                }
            }
        }
        Ok(())
    }
}
