//! Saves a model as a folder that `transformers` loads, or its adapters as one that PEFT loads.

mod checkpoint;

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Write};
use std::path::Path;

pub use checkpoint::Export;
use half::{bf16, f16};
use serde_json::{Map, Value, json};

use super::output::Claim;
use super::source::{CONFIG_FILE, GENERATION_FILE, Source, TOKENIZER_COMPANIONS};
use super::tokenizer::{PLAIN_CLASS, Tokenizer};
use super::{Error, Result};
use crate::checkpoint::pretrained::{TensorFiles, WEIGHTS_FILE};
use crate::checkpoint::tensors::Writer;
use crate::config::ExportDtype;
use crate::nn::Parameters;
use crate::sync::Variable;
use crate::train::models::architecture::EMBEDDING;
use crate::train::models::lora::{
    ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE, Lora, PEFT_PREFIX, factor_of,
};
use crate::{Axis, DType, Group, Mesh};

/// `auto` keeps the source's type if rounding changes the update by less than this share of its norm.
const MOST_ROUNDING: f64 = 0.1;
/// The values that are compared with the source's at once.
const RUN: usize = 1 << 20;

/// Replaces the model in the claimed folder. A failure leaves an earlier one whole. `trained` gives all of a
/// variable, and is asked once for each that is not pretrained, in the model's order.
pub(super) fn save(
    claim: &Claim,
    source: &Source,
    wanted: ExportDtype,
    trained: impl Fn(&Variable) -> Result<Vec<f32>>,
) -> Result<()> {
    let (staging, folder) = (claim.stage()?, claim.folder());
    let all = source.trained_variables((1, 0), &Default::default())?;
    let (factors, variables): (Vec<_>, Vec<_>) =
        all.into_iter().partition(|it| factor_of(&it.name).is_some());
    let files = match source.lora.as_ref().filter(|lora| !lora.merges) {
        Some(lora) => {
            let stored = |it: &Variable| {
                Variable::dense(format!("{PEFT_PREFIX}{}", it.name), it.shape.clone())
            };
            let (path, stored) = (
                staging.path().join(ADAPTER_WEIGHTS_FILE),
                Vec::from_iter(factors.iter().map(stored)),
            );
            write_weights(
                (folder, &path),
                &stored,
                |name| dtype(source, name, wanted),
                |index| trained(&factors[index]),
            )?;
            adapter_files(source, lora)
        }
        None => {
            let whole = |index: usize| whole_weight(source, &variables[index], &trained);
            let written = write_model(
                (folder, &staging.path().join(WEIGHTS_FILE)),
                source,
                &variables,
                wanted,
                whole,
            )?;
            model_files(source, dtype(source, EMBEDDING, written))
        }
    };
    for (name, text) in files {
        write_durably(&staging.path().join(name), text.as_bytes())
            .map_err(|cause| Error::output(folder, cause))?;
    }
    claim.commit(staging)
}

/// With its adapter added in, if it has one.
fn whole_weight(
    source: &Source,
    variable: &Variable,
    trained: impl Fn(&Variable) -> Result<Vec<f32>>,
) -> Result<Vec<f32>> {
    let mut values = match source.weights.as_ref().filter(|_| variable.pretrained.is_some()) {
        Some(files) => files.read(variable, 0..variable.size())?,
        None => trained(variable)?,
    };
    if let Some(lora) = &source.lora
        && let Some([a, b]) = lora.factors(variable)
    {
        lora.merge(&mut values, &trained(&a)?, trained(&b)?)?;
    }
    Ok(values)
}

/// Returns the type that it has chosen.
fn write_model(
    (folder, path): (&Path, &Path),
    source: &Source,
    variables: &[Variable],
    wanted: ExportDtype,
    values: impl Fn(usize) -> Result<Vec<f32>>,
) -> Result<ExportDtype> {
    let first = if wanted == ExportDtype::Auto { ExportDtype::F32 } else { wanted };
    write_weights((folder, path), variables, |name| dtype(source, name, first), values)?;
    // The ranks gather the weights only once, so `auto` decides from those that have been written.
    if wanted != ExportDtype::Auto || !source_type_will_do(source, variables, path) {
        return Ok(first);
    }
    let (wide_path, failed) = (path.with_extension("f32"), |cause| Error::output(folder, cause));
    fs::rename(path, &wide_path).map_err(failed)?;
    let wide = TensorFiles::open(&wide_path)?;
    let read = |index: usize| Ok(wide.read(&variables[index], 0..variables[index].size())?);
    write_weights(
        (folder, path),
        variables,
        |name| dtype(source, name, ExportDtype::Source),
        read,
    )?;
    // NFS would keep an open file in the folder under another name.
    drop(wide);
    fs::remove_file(wide_path).map_err(failed).map(|()| ExportDtype::Source)
}

fn write_durably(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    let mut file = fs::create_dir_all(folder).and_then(|()| fs::File::create(path))?;
    file.write_all(bytes)?;
    file.sync_all().and_then(|()| fs::File::open(folder)?.sync_all())
}

fn write_weights(
    (folder, path): (&Path, &Path),
    variables: &[Variable],
    dtype: impl Fn(&str) -> DType,
    values: impl Fn(usize) -> Result<Vec<f32>>,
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

/// What rank 0 does of a run's save.
pub(super) fn lead(
    claim: &Claim,
    source: &Source,
    parameters: &Parameters,
    wanted: ExportDtype,
) -> Result<()> {
    save(claim, source, wanted, |variable| {
        let slicing = &parameters.params.slicing;
        let holder = slicing.stages.elsewhere.iter().find(|(_, it)| it.name == variable.name);
        if let Some(((rank, _), pipeline)) = holder.zip(patient_pipeline(&slicing.mesh)) {
            return Ok(pipeline.receive(vec![0.0; variable.size()], *rank, 0).wait()?);
        }
        let index = parameters.params.get(&variable.name)?.index;
        Ok(parameters.params.store().whole_weights(index)?.ok_or(crate::Error::Closed)?)
    })
}

/// What the other ranks do meanwhile: they give rank 0 their shards, slices and stages, if they have any.
pub(super) fn assist(mesh: &Mesh, parameters: &Parameters) -> Result<()> {
    let store = parameters.params.store();
    let is_saved =
        |&it: &usize| store.variables[it].pretrained.is_none() && !store.slicing.stages.is_copy(it);
    for index in (0..store.variables.len()).filter(is_saved) {
        if mesh.data_and_context().rank() == 0 {
            let whole = store.whole_weights(index)?.zip(patient_pipeline(mesh));
            whole.map_or(Ok(()), |(whole, pipeline)| pipeline.blocking().send(&whole, 0, 0))?;
        } else if store.stage.is_some() {
            store.master_weights(index)?;
        }
    }
    Ok(())
}

/// A stage waits while those before it are written.
fn patient_pipeline(mesh: &Mesh) -> Option<Group> {
    Some(mesh.group(Axis::Pipeline)?.between_hosts().with_timeout(None).named("the model is saved"))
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

/// The keys that say where the model stops, and whether its own files lack one of those tokens.
pub(super) fn generation_keys(source: &Source) -> (Map<String, Value>, bool) {
    let mut keys = source.generation_config().unwrap_or_default();
    let of_config = source.config_json.get("eos_token_id").cloned();
    keys.entry("eos_token_id").or_insert(of_config.unwrap_or_default());
    let has_changed = add_end_of_text(source, &mut keys);
    (keys, has_changed)
}

fn pretty(value: impl Into<Value>) -> String {
    format!("{:#}\n", value.into())
}

fn files_of(source: &Source) -> BTreeMap<String, String> {
    let mut files = source.small_files();
    if source.tokenizer.is_some() {
        let plain = || pretty(json!({"tokenizer_class": PLAIN_CLASS}));
        files.entry(TOKENIZER_COMPANIONS[0].to_owned()).or_insert_with(plain);
    }
    files
}

fn model_files(source: &Source, dtype: DType) -> BTreeMap<String, String> {
    let (mut files, mut config) = (files_of(source), source.config_json.clone());
    let name = match dtype {
        DType::F16 => "float16",
        DType::BF16 => "bfloat16",
        _ => "float32",
    };
    // Old versions of `transformers` read one key and new ones the other.
    config.extend(["dtype", "torch_dtype"].map(|key| (key.to_owned(), json!(name))));
    add_end_of_text(source, &mut config);
    files.insert(CONFIG_FILE.to_owned(), pretty(config));
    if let Some(mut keys) = source.generation_config()
        && add_end_of_text(source, &mut keys)
    {
        files.insert(GENERATION_FILE.to_owned(), pretty(keys));
    }
    files
}

/// With a `config.json`, `transformers` would look for a whole model in the folder.
fn adapter_files(source: &Source, lora: &Lora) -> BTreeMap<String, String> {
    let mut files = files_of(source);
    files.retain(|name, _| name != CONFIG_FILE && name != GENERATION_FILE);
    if let (keys, true) = generation_keys(source) {
        tracing::warn!(
            "the adapter's base does not stop at all of {}; give PEFT the output's {GENERATION_FILE}",
            keys["eos_token_id"]
        );
        files.insert(GENERATION_FILE.to_owned(), pretty(keys));
    }
    if let Some(config) = source.tokenizer.as_ref().and_then(|it| it.config_without_class.clone()) {
        files.insert(TOKENIZER_COMPANIONS[0].to_owned(), pretty(config));
    }
    let config = lora.peft_config(&source.architecture, source.origin.as_ref());
    files.insert(ADAPTER_CONFIG_FILE.to_owned(), pretty(config));
    files
}
