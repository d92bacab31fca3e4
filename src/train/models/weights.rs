//! A model's first weights: read from safetensors files, or drawn from the seed.

use std::collections::HashMap;
use std::ops::Range;
use std::path::Path;

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rand_distr::{Distribution, StandardNormal, StandardUniform};

use super::architecture::{Architecture, HEAD};
use super::lora::factor_of;
use crate::checkpoint::pretrained::TensorFiles;
use crate::sync::Variable;
use crate::train::source::Source;
use crate::train::{Error, Result};

/// Where the first values come from.
pub(crate) struct First<'a> {
    source: &'a Source,
    seed: u64,
    /// The source's [`numbers`](Source::numbers), unless nothing is drawn.
    numbers: HashMap<String, usize>,
    /// Whether a checkpoint is about to replace all but the pretrained ones.
    is_resumed: bool,
}

impl<'a> First<'a> {
    /// Checks the files' headers. The comparison of a tied head is for one rank to make.
    pub(crate) fn open(source: &'a Source, seed: u64, compares: bool) -> Result<Self> {
        if let Some((folder, files)) = source.folder.as_ref().zip(source.weights.as_ref()) {
            check(&source.architecture, folder, files, compares)?;
        }
        if let Some(files) = &source.first_adapter {
            let all = source.variables((1, 0))?;
            all.iter()
                .filter(|it| factor_of(&it.name).is_some())
                .try_for_each(|it| files.check(it))?;
        }
        Ok(Self { source, seed, numbers: source.numbers()?, is_resumed: false })
    }

    pub(crate) fn before_resume(source: &'a Source) -> Self {
        Self { source, seed: 0, numbers: HashMap::new(), is_resumed: true }
    }

    /// A range of this rank's slice of a parameter. Fresh norms are
    /// one, and matrices normal with a deviation of 0.02. As in PEFT, a fresh `A` is uniform within one over
    /// the root of its inputs, and a fresh `B` is zero.
    pub(crate) fn read(&self, variable: &Variable, range: Range<usize>) -> Result<Vec<f32>> {
        let is_a = factor_of(&variable.name).map(|(_, is_a)| is_a);
        let files = if is_a.is_some() { &self.source.first_adapter } else { &self.source.weights };
        Ok(match (files, is_a) {
            _ if self.is_resumed && variable.pretrained.is_none() => vec![0.0; range.len()],
            (Some(files), _) => files.read(variable, range)?,
            (None, Some(false)) => vec![0.0; range.len()],
            (None, Some(true)) => {
                let bound = (variable.whole_shape()[1] as f32).sqrt().recip();
                self.draw(variable, range, StandardUniform.map(|it: f32| (2.0 * it - 1.0) * bound))
            }
            (None, None) if variable.shape.len() == 1 => vec![1.0; range.len()],
            (None, None) => self.draw(variable, range, StandardNormal.map(|it: f32| 0.02 * it)),
        })
    }

    /// Each parameter has a stream of its own, which runs through its whole.
    fn draw(
        &self,
        variable: &Variable,
        range: Range<usize>,
        kind: impl Distribution<f32>,
    ) -> Vec<f32> {
        let mut random = ChaCha8Rng::seed_from_u64(self.seed);
        random.set_stream(self.numbers[&variable.name] as u64);
        let (mut stream, mut values, mut drawn) =
            (random.sample_iter(kind), Vec::with_capacity(range.len()), 0);
        for run in variable.window().runs(range) {
            values.extend(stream.by_ref().take(run.end - drawn).skip(run.start - drawn));
            drawn = run.end;
        }
        values
    }
}

fn check(
    architecture: &Architecture,
    folder: &Path,
    files: &TensorFiles,
    compares: bool,
) -> Result<()> {
    let needed = architecture.parameters((1, 0))?;
    needed.iter().try_for_each(|variable| files.check(variable))?;
    // Old exports store the rotary frequencies, which follow from the config.
    let is_known = |name: &&str| {
        *name == HEAD
            || name.ends_with("rotary_emb.inv_freq")
            || needed.iter().any(|it| it.name == *name)
    };
    if let Some(name) = files.names().find(|name| !is_known(name)) {
        return Err(Error::model(folder, format!("the weight {name} has no place in this model")));
    }
    if compares && architecture.is_tied && files.shape(HEAD).is_some() {
        let (embedding, head) = (&needed[0], Variable::dense(HEAD, needed[0].shape.clone()));
        for range in (0..head.size()).step_by(1 << 20).map(|at| at..head.size().min(at + (1 << 20)))
        {
            if files.read(&head, range.clone())? != files.read(embedding, range)? {
                let problem = format!("{HEAD} is tied to the embedding, but differs from it");
                return Err(Error::model(folder, problem));
            }
        }
    }
    Ok(())
}
