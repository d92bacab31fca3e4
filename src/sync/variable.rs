//! What a synchronizer knows of a variable.

use serde::{Deserialize, Serialize};

/// A named `f32` buffer of a model.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Variable {
    /// Its name, by which the ranks and a strategy know it.
    pub name: String,
    /// Its shape, with the last axis contiguous. A *row* is one index of the first axis.
    pub shape: Vec<usize>,
    /// Whether a step touches few of its rows, so that only those should travel.
    pub is_sparse: bool,
}

impl Variable {
    /// A variable that travels whole.
    pub fn dense(name: impl Into<String>, shape: impl Into<Vec<usize>>) -> Self {
        Self { name: name.into(), shape: shape.into(), is_sparse: false }
    }

    /// One that travels by rows, such as an embedding.
    pub fn sparse(name: impl Into<String>, shape: impl Into<Vec<usize>>) -> Self {
        Self { is_sparse: true, ..Self::dense(name, shape) }
    }

    /// The number of its values.
    pub fn size(&self) -> usize {
        self.rows().saturating_mul(self.width())
    }

    pub(super) fn rows(&self) -> usize {
        self.shape.first().copied().unwrap_or(1)
    }

    /// The length of a row.
    pub(super) fn width(&self) -> usize {
        self.shape.iter().skip(1).fold(1, |width, &size| width.saturating_mul(size))
    }
}
