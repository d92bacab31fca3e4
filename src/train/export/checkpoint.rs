//! Makes a model or an adapter of a checkpoint, with no job.

use std::fs;
use std::path::{Path, PathBuf};

use crate::checkpoint::{self, Reader};
use crate::config::ExportDtype;
use crate::train::inputs::digest;
use crate::train::origin::{Download, Origin};
use crate::train::output::{self, Claim};
use crate::train::source::{Source, is_small_file};
use crate::train::trainer_state::TrainerState;
use crate::train::{Error, Result, resume};

/// Converts a training checkpoint into a Hugging Face model or a PEFT adapter, as `rankwise export` does. It needs no
/// session, and holds one tensor in memory at a time.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Export {
    /// A checkpoint's folder, or a run's output folder for its newest checkpoint.
    pub checkpoint: PathBuf,
    /// The folder or hub name of the base model that the run started from. It is needed if that model has moved, or if
    /// the checkpoint does not describe its model.
    pub model: Option<PathBuf>,
    /// The dtype in which the weights are saved.
    pub dtype: ExportDtype,
    /// Whether LoRA adapters are merged into the model's weights. By default the run's `lora.merge` decides. Setting it
    /// for a checkpoint with no adapters is an error.
    pub merge: Option<bool>,
    /// Whether a model that is already in the output may be replaced.
    pub overwrite: bool,
}

impl Export {
    /// Creates an export of `checkpoint` that uses [`ExportDtype::Auto`] and does not overwrite an existing model.
    pub fn new(checkpoint: impl Into<PathBuf>) -> Self {
        Self {
            checkpoint: checkpoint.into(),
            model: None,
            dtype: ExportDtype::Auto,
            merge: None,
            overwrite: false,
        }
    }

    /// Writes the model or the adapter into the folder `output`, and returns the step at which the checkpoint was
    /// saved.
    pub fn write(&self, output: impl AsRef<Path>) -> Result<u64> {
        let (given, output) = (&self.checkpoint, output.as_ref());
        let folder =
            resume::newest_in(given)?.ok_or_else(|| Error::model(given, "it has no checkpoint"))?;
        let (reader, progress) =
            (Reader::open(&folder)?, checkpoint::progress(&folder)?.swap_remove(0));
        let given_model = self.model.clone().map(|path| Origin { path, revision: None });
        let source = match (
            TrainerState::of(&progress).filter(|it| !it.files.is_empty()),
            given_model,
        ) {
            (Some(trainer_state), model) => self.described_by(trainer_state, model, &reader)?,
            (None, Some(model)) => {
                self.with_base(Source::of_model(&model, None, Download::All)?, model, None)?
            }
            (None, None) => {
                let problem = "it does not describe its model; give --model, for the config and the tokenizer";
                return Err(Error::model(folder, problem));
            }
        };
        if self.merge.is_some() && source.lora.is_none() {
            return Err(Error::model(folder, "it has no adapters to merge or to keep apart"));
        }
        let variables = source.trained_variables((1, 0), &Default::default())?;
        reader.check(&Vec::from_iter(variables.iter().filter(|it| it.pretrained.is_none())))?;
        source.check_output(output, None)?;
        let claim = Claim::new(output, None)?;
        output::check_model(output, self.overwrite, "choose another folder, or give --overwrite")?;
        super::save(&claim, &source, self.dtype, |variable| Ok(reader.weights(variable)?))?;
        Ok(progress.step)
    }

    /// The model of the files and settings that the checkpoint holds.
    fn described_by(
        &self,
        trainer_state: TrainerState,
        model: Option<Origin>,
        reader: &Reader<'_>,
    ) -> Result<Source> {
        let unpack = || {
            let folder = tempfile::tempdir()?;
            for (name, text) in trainer_state.files.iter().filter(|it| is_small_file(it.0)) {
                let path = folder.path().join(name);
                path.parent()
                    .map_or(Ok(()), fs::create_dir_all)
                    .and_then(|()| fs::write(path, text))?;
            }
            Ok(folder)
        };
        let folder =
            unpack().map_err(|cause: std::io::Error| Error::model(std::env::temp_dir(), cause))?;
        let mut source = Source::of_model(
            &Origin { path: folder.path().to_owned(), revision: None },
            None,
            Download::All,
        )?;
        (source.folder, source.origin, source.lora) =
            (None, trainer_state.origin.clone(), trainer_state.lora.clone());
        if let Some(lora) = &mut source.lora {
            lora.merges = self.merge.unwrap_or(lora.merges);
            if !lora.merges && source.origin.is_none() {
                return Err(Error::model(
                    &self.checkpoint,
                    "its model was fresh, so its adapters have no base",
                ));
            }
        }
        let Some(origin) = source.origin.clone() else { return Ok(source) };
        let parameters = source.architecture.parameters((1, 0))?.into_iter();
        source.frozen = parameters.map(|it| it.name).filter(|name| !reader.has(name)).collect();
        // The same name on the hub means the same commit.
        let base = model.filter(|it| it.path != origin.path).unwrap_or(origin);
        self.with_base(source, base, Some(&trainer_state))
    }

    /// Opens the weights that the run began with. If they would only help to choose a type, they are not
    /// downloaded, and may be missing.
    fn with_base(
        &self,
        mut source: Source,
        base: Origin,
        run: Option<&TrainerState>,
    ) -> Result<Source> {
        let is_whole = source.lora.as_ref().is_none_or(|it| it.merges);
        let is_needed =
            is_whole && (!source.frozen.is_empty() || self.dtype == ExportDtype::Source);
        let open = || {
            let (folder, origin) =
                base.find(if is_needed { Download::All } else { Download::Nothing })?;
            let files = source.open_weights(&folder)?;
            let found = digest(Some(files.digest()?.into()));
            // A run that has saved over its source has left the frozen weights as they were.
            let frozen =
                source.frozen_digest(Some(&files)).ok().filter(|_| !source.frozen.is_empty());
            let is_other = |run: &TrainerState| {
                run.weights() != Some(&found)
                    && frozen.as_deref().is_none_or(|it| run.frozen_weights() != Some(it))
            };
            match run.is_some_and(is_other) {
                true => Err(Error::model(folder, "it is not the model that the run began with")),
                false => Ok((folder, origin, files)),
            }
        };
        match open() {
            Ok((folder, origin, files)) => {
                (source.folder, source.origin, source.weights) =
                    (Some(folder), Some(origin), Some(files));
            }
            Err(cause) if is_needed || self.model.is_some() && !is_whole => {
                let problem = format!(
                    "it needs the weights that its run began with, which --model can give: {cause}"
                );
                return Err(Error::model(&self.checkpoint, problem));
            }
            Err(cause) if is_whole && self.dtype == ExportDtype::Auto => {
                tracing::warn!(
                    "the model is saved as f32, since it cannot be compared with its source: {cause}"
                );
            }
            Err(cause) if !is_whole && base.hub_name().is_none() => {
                tracing::warn!(
                    "the adapter names a base that will not load; --model can give another: {cause}"
                );
            }
            Err(_) => {}
        }
        Ok(source)
    }
}
