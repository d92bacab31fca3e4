//! A model's first weights: read from safetensors files, or drawn from the seed.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};

use half::{bf16, f16};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use serde::Deserialize;

use super::architecture::{Architecture, HEAD};
use super::source::{Source, read_json};
use super::{Error, Result};

pub(super) const WEIGHTS_FILE: &str = "model.safetensors";
pub(super) const INDEX_FILE: &str = "model.safetensors.index.json";

/// Where the first values come from. Parameters go by their place in the architecture's order.
pub(super) enum First {
    /// Their shapes, and the seed.
    Fresh(Vec<(String, Vec<usize>)>, u64),
    Stored(Vec<(String, Stored)>),
    /// A checkpoint is about to replace them.
    Zeros,
}

impl First {
    /// Checks the files' headers. The comparison of a tied head is for one rank to make.
    pub(super) fn open(source: &Source, seed: u64, compares: bool) -> Result<Self> {
        match &source.folder {
            Some(folder) => find(&source.architecture, folder, compares).map(Self::Stored),
            None => Ok(Self::Fresh(source.architecture.parameters(), seed)),
        }
    }

    /// Fresh norms are one, and matrices normal with a deviation of 0.02. Each has a stream of its own.
    pub(super) fn read(&self, parameter: usize, range: Range<usize>) -> Result<Vec<f32>> {
        match self {
            Self::Zeros => Ok(vec![0.0; range.len()]),
            Self::Stored(tensors) => read_range(&tensors[parameter], range),
            Self::Fresh(shapes, _) if shapes[parameter].1.len() == 1 => Ok(vec![1.0; range.len()]),
            Self::Fresh(_, seed) => {
                let mut random = ChaCha8Rng::seed_from_u64(*seed);
                random.set_stream(parameter as u64);
                let normals = random.sample_iter::<f32, _>(rand_distr::StandardNormal);
                let mut values = Vec::with_capacity(range.len());
                values
                    .extend(normals.take(range.end).skip(range.start).map(|normal| 0.02 * normal));
                Ok(values)
            }
        }
    }
}

fn read_range((name, tensor): &(String, Stored), range: Range<usize>) -> Result<Vec<f32>> {
    tensor.read(range).map_err(|error| Error::model(&tensor.file, format!("{name}: {error}")))
}

/// The names of the files that an index spreads the weights over.
pub(super) fn shard_names(index: &Path) -> Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let names: BTreeSet<_> = read_json::<Index>(index)?.weight_map.into_values().collect();
    let is_plain = |name: &str| Path::new(name).file_name().is_some_and(|file| file == name);
    match names.iter().find(|name| !is_plain(name)) {
        Some(name) => Err(Error::model(index, format!("{name:?} is not a file of this folder"))),
        None => Ok(names),
    }
}

/// Where a tensor is stored.
pub(super) struct Stored {
    file: PathBuf,
    data_start: u64,
    info: TensorInfo,
}

fn find(
    architecture: &Architecture,
    folder: &Path,
    compares: bool,
) -> Result<Vec<(String, Stored)>> {
    let files = if folder.join(WEIGHTS_FILE).exists() {
        [WEIGHTS_FILE.to_owned()].into()
    } else if folder.join(INDEX_FILE).exists() {
        shard_names(&folder.join(INDEX_FILE))?
    } else {
        return Err(Error::model(folder, format!("there is no {WEIGHTS_FILE} or {INDEX_FILE}")));
    };
    let mut stored = BTreeMap::new();
    for file in files.iter().map(|name| folder.join(name)) {
        let (data_start, header) =
            read_header(&file).map_err(|error| Error::model(&file, error))?;
        let place =
            |info: &TensorInfo| Stored { file: file.clone(), data_start, info: info.clone() };
        stored.extend(header.tensors().into_iter().map(|(name, info)| (name, place(info))));
    }

    let mut needed = Vec::new();
    for (name, shape) in architecture.parameters() {
        let missing = || Error::model(folder, format!("the weight {name} is missing"));
        let tensor = stored.remove(&name).ok_or_else(missing)?;
        if tensor.info.shape != shape {
            let problem = format!(
                "{name} has the shape {:?}, but config.json gives {shape:?}",
                tensor.info.shape
            );
            return Err(Error::model(&tensor.file, problem));
        }
        needed.push((name, tensor));
    }
    let tied_head = stored.remove_entry(HEAD);
    // Old exports store the rotary frequencies, which follow from the config.
    if let Some(name) = stored.keys().find(|name| !name.ends_with("rotary_emb.inv_freq")) {
        return Err(Error::model(folder, format!("the weight {name} has no place in a Llama")));
    }
    let Some(head) = tied_head.filter(|_| compares) else { return Ok(needed) };
    let len = needed[0].1.info.shape.iter().product();
    for range in (0..len).step_by(1 << 20).map(|start| start..(start + (1 << 20)).min(len)) {
        if head.1.info.shape != needed[0].1.info.shape
            || read_range(&head, range.clone())? != read_range(&needed[0], range)?
        {
            return Err(Error::model(
                folder,
                format!("{HEAD} is tied to the embedding, but differs from it"),
            ));
        }
    }
    Ok(needed)
}

fn read_header(path: &Path) -> io::Result<(u64, Metadata)> {
    const MAX_HEADER_BYTES: u64 = 100 << 20;
    let damaged =
        |problem: &str| io::Error::other(format!("not a whole safetensors file: {problem}"));
    let (mut file, mut length) = (File::open(path)?, [0; 8]);
    file.read_exact(&mut length).map_err(|_| damaged("it has no header"))?;
    let length = u64::from_le_bytes(length);
    if length > MAX_HEADER_BYTES {
        return Err(damaged("its header's length is absurd"));
    }
    let mut json = Vec::new();
    (&mut file).take(length).read_to_end(&mut json)?;
    let header: Metadata = serde_json::from_slice(&json).map_err(|e| damaged(&e.to_string()))?;
    if file.metadata()?.len().checked_sub(8 + length) != Some(header.data_len() as u64) {
        return Err(damaged("its size is not what its header says"));
    }
    Ok((8 + length, header))
}

impl Stored {
    fn read(&self, range: Range<usize>) -> io::Result<Vec<f32>> {
        match self.info.dtype {
            Dtype::F32 => self.read_as(range),
            Dtype::F16 => Ok(self.read_as(range)?.into_iter().map(f16::to_f32).collect()),
            Dtype::BF16 => Ok(self.read_as(range)?.into_iter().map(bf16::to_f32).collect()),
            other => Err(io::Error::other(format!("its type {other} is not f32, f16 or bf16"))),
        }
    }

    fn read_as<T: bytemuck::Pod>(&self, range: Range<usize>) -> io::Result<Vec<T>> {
        let start = self.info.data_offsets.0 + range.start * size_of::<T>();
        let mut file = File::open(&self.file)?;
        file.seek(SeekFrom::Start(self.data_start + start as u64))?;
        let mut values = vec![T::zeroed(); range.len()];
        file.read_exact(bytemuck::cast_slice_mut(&mut values))?;
        Ok(values)
    }
}
