//! Saves a model as a folder that `transformers` loads.

use std::fs;
use std::io::{self, Write};
use std::ops::Deref;
use std::path::Path;

use half::{bf16, f16};
use serde_json::{Map, Value, json};

use super::architecture::EMBEDDING;
use super::output::Claim;
use super::source::{CONFIG_FILE, GENERATION_FILE, Source, TOKENIZER_COMPANIONS, TOKENIZER_FILE};
use super::tokenizer::Tokenizer;
use super::{Error, Result};
use crate::checkpoint::pretrained::{TensorFiles, WEIGHTS_FILE};
use crate::checkpoint::tensors::Writer;
use crate::config::ExportDtype;
use crate::nn::Parameters;
use crate::sync::Variable;
use crate::{DType, Mesh};

/// `auto` keeps the source's type if rounding changes the update by less than this share of its norm.
const MOST_ROUNDING: f64 = 0.1;
/// The values that are compared with the source's at once.
const RUN: usize = 1 << 20;

/// Replaces the model in the claimed folder. A failure leaves an earlier one whole.
pub(super) fn save(
    claim: &Claim,
    source: &Source,
    parameters: &Parameters,
    wanted: ExportDtype,
) -> Result<()> {
    let (staging, folder) = (claim.stage()?, claim.folder());
    let (path, failed) = (staging.path().join(WEIGHTS_FILE), |cause| Error::output(folder, cause));
    let whole = |it: &Variable| Variable::dense(&it.name, it.whole_shape());
    let variables = Vec::from_iter(parameters.iter().map(|it| whole(it.variable())));
    let mut written = if wanted == ExportDtype::Auto { ExportDtype::F32 } else { wanted };
    let gather =
        |index| Ok(parameters.keeper().whole_weights(index)?.ok_or(crate::Error::Closed)?);
    write_weights((folder, &path), &variables, |name| dtype(source, name, written), gather)?;

    // The ranks gather the weights only once, so `auto` decides from those that have been written.
    if wanted == ExportDtype::Auto && source_type_will_do(source, &variables, &path) {
        let wide_path = path.with_extension("f32");
        fs::rename(&path, &wide_path).map_err(failed)?;
        let wide = TensorFiles::open(&wide_path)?;
        let read = |index: usize| Ok(wide.read(&variables[index], 0..variables[index].size())?);
        written = ExportDtype::Source;
        write_weights((folder, &path), &variables, |name| dtype(source, name, written), read)?;
        fs::remove_file(wide_path).map_err(failed)?;
    }
    for (name, bytes) in small_files(source, dtype(source, EMBEDDING, written)).map_err(failed)? {
        write_durably(&staging.path().join(name), &bytes).map_err(failed)?;
    }
    claim.commit(staging)
}

fn write_durably(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    let mut file = fs::create_dir_all(folder).and_then(|()| fs::File::create(path))?;
    file.write_all(bytes)?;
    file.sync_all().and_then(|()| fs::File::open(folder)?.sync_all())
}

fn write_weights<V: Deref<Target = [f32]>>(
    (folder, path): (&Path, &Path),
    variables: &[Variable],
    dtype: impl Fn(&str) -> DType,
    values: impl Fn(usize) -> Result<V>,
) -> Result<()> {
    let failed = |cause: io::Error| Error::output(folder, cause);
    let shapes = variables.iter().map(|it| (&*it.name, it.shape.clone(), dtype(&it.name)));
    let (mut writer, _) = Writer::create(path, shapes).map_err(failed)?;
    for (index, Variable { name, .. }) in variables.iter().enumerate() {
        let (values, dtype) = (values(index)?, dtype(name));
        if !values.iter().all(|&value| rounded(value, dtype).is_finite()) {
            return Err(Error::output(folder, format!("{name} is not finite as {dtype}")));
        }
        let written = match dtype {
            DType::F16 => writer.tensor(&Vec::from_iter(values.iter().copied().map(f16::from_f32))),
            DType::BF16 => {
                writer.tensor(&Vec::from_iter(values.iter().copied().map(bf16::from_f32)))
            }
            _ => writer.tensor(&values[..]),
        };
        written.map_err(failed)?;
    }
    writer.finish().map(drop).map_err(failed)
}

fn rounded(value: f32, dtype: DType) -> f32 {
    match dtype {
        DType::F16 => f16::from_f32(value).to_f32(),
        DType::BF16 => bf16::from_f32(value).to_f32(),
        _ => value,
    }
}

/// Whether the source has narrow weights, whose type keeps the update that is in the `f32` file at `path`.
fn source_type_will_do(source: &Source, variables: &[Variable], path: &Path) -> bool {
    let Some(base) = &source.weights else { return false };
    let mut types = variables.iter().map(|it| base.dtype(&it.name));
    let Some(narrow) = types.find(|&dtype| dtype != DType::F32) else { return false };
    let reason = match rounding_and_update(base, variables, path) {
        Ok([rounding, update]) if rounding == 0.0 || rounding < MOST_ROUNDING * update => {
            return true;
        }
        Ok([rounding, update]) => {
            format!(
                "rounding to {narrow} would change the update by {:.0}% of its norm",
                100.0 * rounding / update
            )
        }
        Err(cause) => format!("it could not be compared with its source: {cause}"),
    };
    tracing::warn!(
        "the model is saved as f32, since {reason}; train.export_dtype chooses another type"
    );
    false
}

/// The norm of what rounding to the types of `base` would change, and that of the update since `base`.
fn rounding_and_update(
    base: &TensorFiles,
    variables: &[Variable],
    path: &Path,
) -> Result<[f64; 2]> {
    let (trained, mut rounding, mut update) = (TensorFiles::open(path)?, 0.0, 0.0);
    for variable in variables {
        let (dtype, size) = (base.dtype(&variable.name), variable.size());
        for run in (0..size).step_by(RUN).map(|start| start..size.min(start + RUN)) {
            for (new, old) in
                trained.read(variable, run.clone())?.into_iter().zip(base.read(variable, run)?)
            {
                rounding += f64::from(rounded(new, dtype) - new).powi(2);
                update += f64::from(new - old).powi(2);
            }
        }
    }
    Ok([rounding, update].map(f64::sqrt))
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

/// The type in which the weight of this name is written.
fn dtype(source: &Source, name: &str, wanted: ExportDtype) -> DType {
    match (wanted, &source.weights) {
        (ExportDtype::Source, Some(files)) => files.dtype(name),
        (ExportDtype::BF16, _) => DType::BF16,
        (ExportDtype::F16, _) => DType::F16,
        _ => DType::F32,
    }
}

/// A model must stop where the texts and the replies that it was trained on end. It says whether it has
/// changed anything.
fn add_end_of_text(source: &Source, keys: &mut Map<String, Value>) -> bool {
    let listed = keys.get("eos_token_id").filter(|ids| !ids.is_null());
    let mut ids =
        listed.map_or(Vec::new(), |ids| ids.as_array().cloned().unwrap_or(vec![ids.clone()]));
    let before = ids.len();
    let end_of_turn = source.tokenizer.as_ref().and_then(Tokenizer::end_of_turn);
    if let Some(end) = source.architecture.end_of_text.filter(|&end| !ids.contains(&end.into())) {
        ids.insert(0, end.into());
    }
    let is_new =
        |&end: &u32| (end as usize) < source.architecture.vocabulary && !ids.contains(&end.into());
    ids.extend(end_of_turn.filter(is_new).map(Value::from));
    let has_changed = ids.len() > before;
    if has_changed {
        keys.insert("eos_token_id".to_owned(), ids.into());
    }
    has_changed
}

fn small_files(source: &Source, dtype: DType) -> io::Result<Vec<(&'static str, Vec<u8>)>> {
    let pretty = |value: Value| format!("{value:#}\n").into_bytes();
    let mut config = source.config_json.clone();
    let name = match dtype {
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
