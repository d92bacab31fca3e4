//! Saves a model as a folder that `transformers` loads.

use std::borrow::Cow;
use std::fs;
use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;

use safetensors::{Dtype, View};
use serde_json::{Value, json};

use super::source::{CONFIG_FILE, GENERATION_FILE, Source, TOKENIZER_COMPANIONS, TOKENIZER_FILE};
use super::weights::{INDEX_FILE, WEIGHTS_FILE};
use super::{Error, Result};
use crate::nn::{Parameter, Parameters};

/// Makes sure, before any training, that the model can be saved and replaces nothing unasked.
pub(super) fn check(folder: &Path, overwrite: bool) -> Result<()> {
    let ours = [WEIGHTS_FILE, INDEX_FILE, CONFIG_FILE, TOKENIZER_FILE];
    if let Some(file) = ours.iter().find(|file| !overwrite && folder.join(file).exists()) {
        let problem =
            format!("it has a {file}; choose another train.output, or set train.overwrite = true");
        return Err(Error::output(folder, problem));
    }
    let probe = fs::create_dir_all(folder).and_then(|()| tempfile::tempfile_in(folder));
    probe.map(drop).map_err(|error| Error::output(folder, error))
}

/// Writes every file under a temporary name first, so a failure leaves an earlier model whole.
pub(super) fn save(folder: &Path, source: &Source, parameters: &Parameters) -> Result<()> {
    let mut tensors = Vec::new();
    for parameter in parameters.iter() {
        let (name, values) = (parameter.name().to_owned(), parameter.values()?);
        if !values.iter().all(|value| value.is_finite()) {
            return Err(Error::output(folder, format!("{name} is not finite")));
        }
        tensors.push((name, Saved(parameter, values)));
    }
    let write = || -> io::Result<()> {
        let staging = tempfile::Builder::new().prefix(".saving-").tempdir_in(folder)?;
        let mut files = small_files(source)?;
        for (name, bytes) in &files {
            let mut file = fs::File::create(staging.path().join(name))?;
            file.write_all(bytes).and_then(|()| file.sync_all())?;
        }
        let weights = staging.path().join(WEIGHTS_FILE);
        let format = [("format".to_owned(), "pt".to_owned())].into();
        safetensors::serialize_to_file(tensors, Some(format), &weights)
            .map_err(io::Error::other)?;
        // The library may make its file private, unlike the others.
        fs::set_permissions(
            &weights,
            fs::metadata(staging.path().join(CONFIG_FILE))?.permissions(),
        )?;
        fs::File::open(&weights)?.sync_all()?;
        files.push((WEIGHTS_FILE, Vec::new()));
        for (name, _) in &files {
            fs::rename(staging.path().join(name), folder.join(name))?;
        }
        // What is left of a replaced model would be taken for part of this one.
        let known =
            [INDEX_FILE, TOKENIZER_FILE, GENERATION_FILE].into_iter().chain(TOKENIZER_COMPANIONS);
        let stale = known.filter(|known| files.iter().all(|(name, _)| name != known));
        stale
            .map(|name| folder.join(name))
            .filter(|path| path.exists())
            .try_for_each(fs::remove_file)
    };
    write().map_err(|error| Error::output(folder, error))
}

fn small_files(source: &Source) -> io::Result<Vec<(&'static str, Vec<u8>)>> {
    let pretty = |value: Value| format!("{value:#}\n").into_bytes();
    let mut config = source.config_json.clone();
    // Old versions of `transformers` read one key and new ones the other.
    config.extend(["dtype", "torch_dtype"].map(|key| (key.to_owned(), json!("float32"))));
    let mut files = vec![(CONFIG_FILE, pretty(config.into()))];
    let mut carried = vec![GENERATION_FILE];
    if let Some(tokenizer) = &source.tokenizer {
        files.push((TOKENIZER_FILE, tokenizer.json.clone().into_bytes()));
        if source.has_own_tokenizer {
            carried.extend(TOKENIZER_COMPANIONS);
        } else {
            let class = json!({"tokenizer_class": "PreTrainedTokenizerFast"});
            files.push((TOKENIZER_COMPANIONS[0], pretty(class)));
        }
    }
    for name in carried {
        if let Some(path) = source.folder.as_ref().map(|f| f.join(name)).filter(|p| p.exists()) {
            files.push((name, fs::read(path)?));
        }
    }
    Ok(files)
}

struct Saved(Parameter, Arc<Vec<f32>>);

impl View for Saved {
    fn dtype(&self) -> Dtype {
        Dtype::F32
    }

    fn shape(&self) -> &[usize] {
        self.0.shape()
    }

    fn data(&self) -> Cow<'_, [u8]> {
        bytemuck::cast_slice(&self.1).into()
    }

    fn data_len(&self) -> usize {
        size_of_val(&self.1[..])
    }
}
