//! Reads slices of tensors from safetensors files, and nothing else of them.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use half::{bf16, f16};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use serde::Deserialize;

use crate::config::read_at_most;
use crate::params::Variable;

pub(crate) const WEIGHTS_FILE: &str = "model.safetensors";
pub(crate) const INDEX_FILE: &str = "model.safetensors.index.json";

/// What is wrong with a file or folder.
#[derive(Debug, thiserror::Error)]
#[error("{}: {problem}", path.display())]
pub(crate) struct FileError {
    pub(crate) path: PathBuf,
    pub(crate) problem: String,
}

type Result<T> = std::result::Result<T, FileError>;

fn failed(path: &Path, problem: impl Display) -> FileError {
    FileError { path: path.to_owned(), problem: problem.to_string() }
}

/// The tensors of a file, or of a Hugging Face folder.
pub(crate) struct TensorFiles {
    path: PathBuf,
    stored: BTreeMap<String, Stored>,
}

struct Stored {
    file: PathBuf,
    /// It stays open, since a save may replace the file.
    handle: Arc<File>,
    data_start: u64,
    info: TensorInfo,
}

/// The names of the files that an index spreads the weights over.
pub(crate) fn shard_names(index: &Path) -> Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let bytes = read_at_most(index, 256 << 20).map_err(|error| failed(index, error))?;
    let parsed = serde_json::from_slice::<Index>(
        bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes),
    );
    let names =
        BTreeSet::from_iter(parsed.map_err(|error| failed(index, error))?.weight_map.into_values());
    let is_plain = |name: &str| Path::new(name).file_name().is_some_and(|file| file == name);
    match names.iter().find(|name| !is_plain(name)) {
        Some(name) => Err(failed(index, format!("{name:?} is not a file of this folder"))),
        None => Ok(names),
    }
}

impl TensorFiles {
    /// Checks the files' headers.
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let files = if !path.is_dir() {
            vec![path.to_owned()]
        } else if path.join(WEIGHTS_FILE).exists() {
            vec![path.join(WEIGHTS_FILE)]
        } else if path.join(INDEX_FILE).exists() {
            shard_names(&path.join(INDEX_FILE))?.iter().map(|name| path.join(name)).collect()
        } else {
            return Err(failed(path, format!("there is no {WEIGHTS_FILE} or {INDEX_FILE}")));
        };
        let mut stored = BTreeMap::new();
        for file in files {
            let handle = Arc::new(File::open(&file).map_err(|error| failed(&file, error))?);
            let (data_start, header) =
                read_header(&handle).map_err(|error| failed(&file, error))?;
            let place = |info: &TensorInfo| Stored {
                file: file.clone(),
                handle: handle.clone(),
                data_start,
                info: info.clone(),
            };
            stored.extend(header.tensors().into_iter().map(|(name, info)| (name, place(info))));
        }
        Ok(Self { path: path.to_owned(), stored })
    }

    fn find(&self, variable: &Variable) -> Result<&Stored> {
        let (name, shape) = (&variable.name, variable.whole_shape());
        match self.stored.get(name) {
            None => Err(failed(&self.path, format!("the weight {name} is missing"))),
            Some(Stored { file, info, .. }) if info.shape != shape => Err(failed(
                file,
                format!("{name} has the shape {:?}, but the model gives {shape:?}", info.shape),
            )),
            Some(stored) => Ok(stored),
        }
    }

    /// A range of the variable's slice.
    pub(crate) fn read(&self, variable: &Variable, range: Range<usize>) -> Result<Vec<f32>> {
        let (stored, window) = (self.find(variable)?, variable.window());
        let runs = (range.len(), window.runs(range));
        let values = match stored.info.dtype {
            Dtype::F32 => stored.read(runs),
            Dtype::F16 => stored.read(runs).map(|it| it.into_iter().map(f16::to_f32).collect()),
            Dtype::BF16 => stored.read(runs).map(|it| it.into_iter().map(bf16::to_f32).collect()),
            other => Err(io::Error::other(format!("its type {other} is not f32, f16 or bf16"))),
        };
        values.map_err(|error| failed(&stored.file, format!("{}: {error}", variable.name)))
    }
}

#[cfg(feature = "train")]
impl TensorFiles {
    pub(crate) fn shape(&self, name: &str) -> Option<&[usize]> {
        self.stored.get(name).map(|stored| &stored.info.shape[..])
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        self.stored.keys().map(String::as_str)
    }

    /// Gives a tensor the name `new`, unless another has that.
    pub(crate) fn rename_unless_present(&mut self, old: &str, new: &str) {
        if !self.stored.contains_key(new)
            && let Some(stored) = self.stored.remove(old)
        {
            self.stored.insert(new.to_owned(), stored);
        }
    }

    /// Checks that the variable is there, with its whole shape.
    pub(crate) fn check(&self, variable: &Variable) -> Result<()> {
        self.find(variable).map(drop)
    }

    pub(crate) fn dtype(&self, name: &str) -> crate::DType {
        match self.stored.get(name).map(|stored| stored.info.dtype) {
            Some(Dtype::F16) => crate::DType::F16,
            Some(Dtype::BF16) => crate::DType::BF16,
            _ => crate::DType::F32,
        }
    }

    /// Of the names, and of a KiB from the start, the middle and the end of each tensor. Reading all
    /// would take each rank as long as loading the whole model.
    pub(crate) fn digest(&self) -> Result<u32> {
        let mut sum = crc32fast::Hasher::new();
        for (name, stored) in &self.stored {
            let len = stored.info.data_offsets.1 - stored.info.data_offsets.0;
            let runs = samples(len, 1024);
            let sample = stored.read((runs.iter().map(Range::len).sum(), runs.into_iter()));
            sum.update(name.as_bytes());
            sum.update(&sample.map_err(|error| failed(&stored.file, error))?);
        }
        Ok(sum.finalize())
    }

    /// A checksum of samples of these variables' values, whatever type they are stored in.
    pub(crate) fn digest_of_values(&self, variables: &[Variable]) -> Result<u32> {
        let mut sum = crc32fast::Hasher::new();
        for variable in variables {
            sum.update(variable.name.as_bytes());
            for run in samples(variable.size(), 256) {
                self.read(variable, run)?.iter().for_each(|it| sum.update(&it.to_le_bytes()));
            }
        }
        Ok(sum.finalize())
    }

    /// Whether this folder has a model's weights.
    pub(crate) fn is_in(folder: &Path) -> bool {
        [WEIGHTS_FILE, INDEX_FILE].iter().any(|name| folder.join(name).exists())
    }
}

/// The start, the middle and the end of `len` things.
fn samples(len: usize, each: usize) -> [Range<usize>; 3] {
    [0, len / 2, len.saturating_sub(each)].map(|start| start..len.min(start + each))
}

impl Stored {
    fn read<T: bytemuck::Pod>(
        &self,
        (len, runs): (usize, impl Iterator<Item = Range<usize>>),
    ) -> io::Result<Vec<T>> {
        let (file, mut values, mut done) = (&self.handle, vec![T::zeroed(); len], 0);
        for run in runs {
            let start =
                self.data_start + (self.info.data_offsets.0 + run.start * size_of::<T>()) as u64;
            file.read_exact_at(bytemuck::cast_slice_mut(&mut values[done..][..run.len()]), start)?;
            done += run.len();
        }
        Ok(values)
    }
}

fn read_header(mut file: &File) -> io::Result<(u64, Metadata)> {
    const MAX_HEADER_BYTES: u64 = 100 << 20;
    let damaged =
        |problem: &str| io::Error::other(format!("not a whole safetensors file: {problem}"));
    let mut length = [0; 8];
    file.read_exact(&mut length).map_err(|_| damaged("it has no header"))?;
    let length = u64::from_le_bytes(length);
    if length > MAX_HEADER_BYTES {
        return Err(damaged("its header's length is absurd"));
    }
    let mut json = Vec::new();
    file.take(length).read_to_end(&mut json)?;
    let header: Metadata = serde_json::from_slice(&json).map_err(|e| damaged(&e.to_string()))?;
    if file.metadata()?.len().checked_sub(8 + length) != Some(header.data_len() as u64) {
        return Err(damaged("its size is not what its header says"));
    }
    Ok((8 + length, header))
}
