//! Reads a checkpoint's weights with no job, one variable at a time.

use std::path::Path;

use rankwise_engine::error;

use super::load::check_variables;
use super::manifest::{Manifest, WEIGHTS};
use super::source::Source;
use crate::Result;
use crate::params::Variable;

pub(crate) struct Reader<'a> {
    folder: &'a Path,
    manifest: Manifest,
}

impl<'a> Reader<'a> {
    pub(crate) fn open(folder: &'a Path) -> Result<Self> {
        Ok(Self { folder, manifest: Manifest::read(folder)? })
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.manifest.model.shapes.contains_key(name)
    }

    /// Checks that it has these variables and no others.
    pub(crate) fn check(&self, variables: &[&Variable]) -> Result<()> {
        check_variables(&self.manifest, variables)
            .map_err(|problem| error::checkpoint(self.folder, problem))
    }

    /// It checks the sums of what it reads.
    pub(crate) fn weights(&self, variable: &Variable) -> Result<Vec<f32>> {
        Source { folder: self.folder, manifest: &self.manifest }.array(
            WEIGHTS,
            variable,
            0..variable.size(),
        )
    }
}
