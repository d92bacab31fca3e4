//! The list of what a checkpoint holds. Each rank's details are in a record of their own, which is read when needed.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use rankwise_engine::error;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::parts::Parts;
use super::tensors::{Extent, Writer};
use crate::config::read_at_most;
use crate::{Result, Slice};

pub(super) const FILE: &str = "manifest.json";
const VERSION: u64 = 2;
/// Version 1 holds every rank's record, which is about 1 GiB for 4,000 ranks.
const MAX_BYTES: u64 = 8 << 30;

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

fn record_path(folder: &Path, rank: usize) -> PathBuf {
    folder.join(format!("rank-{rank}.json"))
}

#[derive(Serialize, Deserialize)]
pub(super) struct Manifest {
    #[serde(flatten)]
    pub(super) model: Model,
    pub(super) parts: BTreeMap<String, Parts>,
    pub(super) ranks: Vec<RankEntry>,
    /// If it is above 1.
    pub(super) tp_size: Option<usize>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Model {
    pub(super) optimizer: String,
    pub(super) moments: usize,
    pub(super) shapes: BTreeMap<String, Vec<usize>>,
}

#[derive(Serialize, Deserialize)]
struct Version1 {
    #[serde(flatten)]
    model: Model,
    ranks: Vec<RankRecord>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    tp_size: Option<usize>,
}

/// What every rank needs to know of one rank.
#[derive(Serialize, Deserialize)]
pub(super) struct RankEntry {
    pub(super) step: u64,
    pub(super) data_position: u64,
    /// All of the user's file.
    pub(super) user: Option<Extent>,
    /// Of the record's file.
    crc32: u32,
    #[serde(skip)]
    record: OnceCell<RankRecord>,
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

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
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

/// Of the compact JSON, with the keys in the order of the fields.
fn checksum(contents: &impl Serialize) -> u32 {
    crc32fast::hash(&serde_json::to_vec(contents).unwrap_or_default())
}

fn write_file(path: &Path, bytes: &[u8]) -> Result<()> {
    let write = || {
        let mut writer = Writer::raw(path)?;
        writer.append(bytes)?;
        writer.finish()
    };
    write().map(drop).map_err(super::write::failed(path))
}

fn parse<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T, String> {
    serde_json::from_slice(bytes).map_err(|cause| format!("it is damaged: {cause}"))
}

const WRONG_SUM: &str = "it is damaged: its checksum is wrong";

impl RankRecord {
    fn entry(&self, crc32: u32) -> RankEntry {
        let (step, data_position) = (self.step, self.data_position);
        let user = self.files.get(USER).map(|file| file.header);
        RankEntry { step, data_position, user, crc32, record: OnceCell::new() }
    }

    pub(super) fn write(&self, folder: &Path, rank: usize) -> Result<RankEntry> {
        let bytes = serde_json::to_vec(self).unwrap_or_default();
        write_file(&record_path(folder, rank), &bytes)?;
        Ok(self.entry(crc32fast::hash(&bytes)))
    }

    pub(super) fn check_sizes(&self, folder: &Path, rank: usize) -> Result<()> {
        self.files
            .iter()
            .try_for_each(|(role, it)| it.check_size(&folder.join(file_name(role, rank))))
    }

    fn read(folder: &Path, rank: usize, entry: &RankEntry) -> Result<Self> {
        let path = record_path(folder, rank);
        let read = || match read_at_most(&path, MAX_BYTES)? {
            bytes if crc32fast::hash(&bytes) == entry.crc32 => parse(&bytes),
            _ => Err(WRONG_SUM.to_owned()),
        };
        read().map_err(|problem| error::checkpoint(&path, problem))
    }
}

impl FileRecord {
    pub(super) fn check_size(&self, path: &Path) -> Result<()> {
        match path.metadata().map_err(|cause| error::checkpoint(path, cause))?.len() {
            found if found == self.bytes => Ok(()),
            found => {
                let problem = format!("it is damaged: it has {found} of {} bytes", self.bytes);
                Err(error::checkpoint(path, problem))
            }
        }
    }
}

/// The manifest's file. Its contents are only parsed once their version is known.
#[derive(Deserialize)]
struct Versioned<'a> {
    #[serde(default)]
    version: Value,
    #[serde(default)]
    crc32: Value,
    #[serde(borrow)]
    contents: Option<&'a RawValue>,
}

impl Versioned<'_> {
    fn checked<T: DeserializeOwned + Serialize>(&self) -> Result<T, String> {
        let contents = parse(self.contents.map_or("null", RawValue::get).as_bytes())?;
        if self.crc32 == checksum(&contents) { Ok(contents) } else { Err(WRONG_SUM.to_owned()) }
    }
}

impl Manifest {
    fn empty(model: Model, tp_size: Option<usize>) -> Self {
        let parts = model.shapes.keys().map(|name| (name.clone(), Parts::default())).collect();
        Self { model, parts, ranks: Vec::new(), tp_size }
    }

    fn add_rank(&mut self, entry: RankEntry, record: &RankRecord) {
        for (name, parts) in &mut self.parts {
            let (slice, range) = (record.slices.get(name), record.ranges.get(name));
            // A rank of another stage has neither.
            if slice.is_some() || range.is_some() {
                parts.add(self.ranks.len(), slice.copied(), range.copied());
            }
        }
        self.ranks.push(entry);
    }

    /// Reads the ranks' records one at a time, and checks that their files are there at their full size.
    pub(super) fn of_draft(
        draft: &Path,
        model: Model,
        tp_size: Option<usize>,
        ranks: Vec<RankEntry>,
    ) -> Result<Self> {
        let mut manifest = Self::empty(model, tp_size);
        for (rank, entry) in ranks.into_iter().enumerate() {
            let record = RankRecord::read(draft, rank, &entry)?;
            record.check_sizes(draft, rank)?;
            manifest.add_rank(entry, &record);
        }
        Ok(manifest)
    }

    fn of_version_1(Version1 { model, ranks, tp_size }: Version1) -> Self {
        let mut manifest = Self::empty(model, tp_size);
        for (rank, record) in ranks.into_iter().enumerate() {
            manifest.add_rank(record.entry(checksum(&record)), &record);
            manifest.ranks[rank].record = record.into();
        }
        manifest
    }

    pub(super) fn checksum(&self) -> u32 {
        checksum(self)
    }

    pub(super) fn write(&self, folder: &Path) -> Result<()> {
        let text = json!({"version": VERSION, "crc32": self.checksum(), "contents": self});
        write_file(&folder.join(FILE), format!("{text}\n").as_bytes())
    }

    pub(super) fn read(folder: &Path) -> Result<Self> {
        let path = folder.join(FILE);
        let read = || {
            let bytes = read_at_most(&path, MAX_BYTES)?;
            let file: Versioned<'_> = parse(&bytes)?;
            let manifest = match file.version.as_u64() {
                Some(1) => Self::of_version_1(file.checked()?),
                Some(VERSION) => file.checked()?,
                _ => {
                    let version = file.version.to_string();
                    return Err(format!(
                        "its version is {version:.20}, and this build reads 1 to {VERSION}"
                    ));
                }
            };
            if manifest.ranks.is_empty() { Err("it has no ranks".to_owned()) } else { Ok(manifest) }
        };
        read().map_err(|problem| error::checkpoint(&path, problem))
    }

    /// The record of one of its ranks, which is kept once it has been read.
    pub(super) fn record(&self, folder: &Path, rank: usize) -> Result<&RankRecord> {
        let entry = &self.ranks[rank];
        if let Some(record) = entry.record.get() {
            return Ok(record);
        }
        let record = RankRecord::read(folder, rank, entry)?;
        Ok(entry.record.get_or_init(|| record))
    }
}
