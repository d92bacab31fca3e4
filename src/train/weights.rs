//! A model's first weights: read from safetensors files, or drawn from the seed.

use std::ops::Range;
use std::path::Path;

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::architecture::{Architecture, HEAD};
use super::source::Source;
use super::{Error, Result};
use crate::checkpoint::pretrained::TensorFiles;
use crate::sync::Variable;

/// Where the first values come from.
pub(super) enum First<'a> {
    /// From this seed.
    Fresh(u64),
    Stored(&'a TensorFiles),
    /// A checkpoint is about to replace them.
    Zeros,
}

impl<'a> First<'a> {
    /// Checks the files' headers. The comparison of a tied head is for one rank to make.
    pub(super) fn open(source: &'a Source, seed: u64, compares: bool) -> Result<Self> {
        match source.folder.as_ref().zip(source.weights.as_ref()) {
            Some((folder, files)) => {
                check(&source.architecture, folder, files, compares).map(|()| Self::Stored(files))
            }
            None => Ok(Self::Fresh(seed)),
        }
    }

    /// A range of this rank's slice of the parameter with this place in the architecture's order. Fresh
    /// norms are one, and matrices normal with a deviation of 0.02. Each has a stream of its own.
    pub(super) fn read(
        &self,
        place: usize,
        variable: &Variable,
        range: Range<usize>,
    ) -> Result<Vec<f32>> {
        match self {
            Self::Zeros => Ok(vec![0.0; range.len()]),
            Self::Stored(files) => Ok(files.read(variable, range)?),
            Self::Fresh(_) if variable.shape.len() == 1 => Ok(vec![1.0; range.len()]),
            Self::Fresh(seed) => {
                let mut random = ChaCha8Rng::seed_from_u64(*seed);
                random.set_stream(place as u64);
                let mut normals = random.sample_iter::<f32, _>(rand_distr::StandardNormal);
                let (mut values, mut drawn) = (Vec::with_capacity(range.len()), 0);
                for run in variable.window().runs(range) {
                    let wanted = normals.by_ref().take(run.end - drawn).skip(run.start - drawn);
                    values.extend(wanted.map(|normal| 0.02 * normal));
                    drawn = run.end;
                }
                Ok(values)
            }
        }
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
