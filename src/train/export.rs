//! Saves a model as a folder that `transformers` loads.

use std::fs;
use std::io::{self, Write};
use std::path::Path;

use half::{bf16, f16};
use serde_json::{Map, Value, json};

use super::architecture::EMBEDDING;
use super::source::{CONFIG_FILE, GENERATION_FILE, Source, TOKENIZER_COMPANIONS, TOKENIZER_FILE};
use super::{Error, Result};
use crate::checkpoint::pretrained::{INDEX_FILE, WEIGHTS_FILE};
use crate::checkpoint::tensors::Writer;
use crate::nn::Parameters;
use crate::{DType, Mesh};

pub(super) const STAGING: &str = ".saving-";

/// What a save writes if the model has it, and otherwise removes.
fn optional_files() -> impl Iterator<Item = &'static str> {
    [INDEX_FILE, TOKENIZER_FILE, GENERATION_FILE].into_iter().chain(TOKENIZER_COMPANIONS)
}

/// Makes sure, before any training, that the model can be saved and replaces nothing unasked.
pub(super) fn check(folder: &Path, overwrite: bool) -> Result<()> {
    let mut ours = [WEIGHTS_FILE, CONFIG_FILE].into_iter().chain(optional_files());
    if let Some(file) = ours.find(|file| !overwrite && folder.join(file).exists()) {
        let problem =
            format!("it has a {file}; choose another train.output, or set train.overwrite = true");
        return Err(Error::output(folder, problem));
    }
    let prepare = || {
        // A run that was killed while it saved has left these.
        let mut left = fs::read_dir(folder)?
            .flatten()
            .filter(|it| it.file_name().to_string_lossy().starts_with(STAGING));
        left.try_for_each(|entry| fs::remove_dir_all(entry.path()))?;
        tempfile::tempfile_in(folder)
    };
    prepare().map(drop).map_err(|error| Error::output(folder, error))
}

/// Writes every file under a temporary name first, so a failure leaves an earlier model whole.
pub(super) fn save(folder: &Path, source: &Source, parameters: &Parameters) -> Result<()> {
    let failed = |error: io::Error| Error::output(folder, error);
    let staging = tempfile::Builder::new().prefix(STAGING).tempdir_in(folder).map_err(failed)?;
    let all = Vec::from_iter(parameters.iter());
    let shapes =
        all.iter().map(|it| (it.name(), it.variable().whole_shape(), dtype(source, it.name())));
    let (mut writer, _) =
        Writer::create(&staging.path().join(WEIGHTS_FILE), shapes).map_err(failed)?;
    for (index, parameter) in all.iter().enumerate() {
        let values = parameters.keeper().whole_weights(index)?.ok_or(crate::Error::Closed)?;
        let dtype = dtype(source, parameter.name());
        let largest = if dtype == DType::F16 { f16::MAX.to_f32() } else { bf16::MAX.to_f32() };
        if !values.iter().all(|value| value.abs() <= largest) {
            return Err(Error::output(
                folder,
                format!("{} is not finite as {dtype}", parameter.name()),
            ));
        }
        let written = match dtype {
            DType::F16 => writer.tensor(&Vec::from_iter(values.iter().copied().map(f16::from_f32))),
            DType::BF16 => {
                writer.tensor(&Vec::from_iter(values.iter().copied().map(bf16::from_f32)))
            }
            _ => writer.tensor(&values),
        };
        written.map_err(failed)?;
    }
    let write = || -> io::Result<()> {
        writer.finish()?;
        let mut files = small_files(source)?;
        for (name, bytes) in &files {
            let mut file = fs::File::create(staging.path().join(name))?;
            file.write_all(bytes).and_then(|()| file.sync_all())?;
        }
        files.push((WEIGHTS_FILE, Vec::new()));
        for (name, _) in &files {
            fs::rename(staging.path().join(name), folder.join(name))?;
        }
        // What is left of a replaced model would be taken for part of this one.
        let stale = optional_files().filter(|known| files.iter().all(|(name, _)| name != known));
        stale
            .map(|name| folder.join(name))
            .filter(|path| path.exists())
            .try_for_each(fs::remove_file)
    };
    write().map_err(failed)
}

/// What the other ranks do meanwhile: they give rank 0 their shards and slices, if they have any.
pub(super) fn assist(mesh: &Mesh, parameters: &Parameters) -> Result<()> {
    let (count, mut keeper) = (parameters.iter().count(), parameters.keeper());
    if mesh.data().rank() == 0 {
        (0..count).try_for_each(|index| keeper.whole_weights(index).map(drop))?;
    } else if keeper.replica().is_none() {
        (0..count).try_for_each(|index| keeper.master_weights(index).map(drop))?;
    }
    Ok(())
}

/// A weight keeps the type that it was stored in.
fn dtype(source: &Source, name: &str) -> DType {
    source.weights.as_ref().map_or(DType::F32, |files| files.dtype(name))
}

/// A base model that has been trained with another tokenizer must stop at that one's end. It says
/// whether it has changed anything.
fn add_end_of_text(source: &Source, keys: &mut Map<String, Value>) -> bool {
    let Some(end) = source.architecture.end_of_text else { return false };
    let listed = keys.get("eos_token_id").filter(|ids| !ids.is_null());
    let mut ids =
        listed.map_or(Vec::new(), |ids| ids.as_array().cloned().unwrap_or(vec![ids.clone()]));
    if ids.contains(&end.into()) {
        return false;
    }
    ids.insert(0, end.into());
    keys.insert("eos_token_id".to_owned(), ids.into());
    true
}

fn small_files(source: &Source) -> io::Result<Vec<(&'static str, Vec<u8>)>> {
    let pretty = |value: Value| format!("{value:#}\n").into_bytes();
    let mut config = source.config_json.clone();
    let name = match dtype(source, EMBEDDING) {
        DType::F16 => "float16",
        DType::BF16 => "bfloat16",
        _ => "float32",
    };
    // Old versions of `transformers` read one key and new ones the other.
    config.extend(["dtype", "torch_dtype"].map(|key| (key.to_owned(), json!(name))));
    add_end_of_text(source, &mut config);
    let mut files = vec![(CONFIG_FILE, pretty(config.into()))];
    let mut carried = vec![(&source.folder, GENERATION_FILE)];
    if let Some(tokenizer) = &source.tokenizer {
        files.push((TOKENIZER_FILE, tokenizer.json.clone().into_bytes()));
        carried.extend(TOKENIZER_COMPANIONS.map(|name| (&tokenizer.folder, name)));
    }
    for (folder, name) in carried {
        match folder.as_ref().map(|folder| folder.join(name)).filter(|path| path.exists()) {
            Some(path) => {
                let bytes = fs::read(path)?;
                let keys = (name == GENERATION_FILE)
                    .then(|| serde_json::from_slice(&bytes).ok())
                    .flatten();
                let changed =
                    keys.and_then(|mut keys| add_end_of_text(source, &mut keys).then_some(keys));
                files.push((name, changed.map_or(bytes, |keys| pretty(keys.into()))));
            }
            None if name == TOKENIZER_COMPANIONS[0] => {
                files.push((name, pretty(json!({"tokenizer_class": "PreTrainedTokenizerFast"}))));
            }
            None => {}
        }
    }
    Ok(files)
}
