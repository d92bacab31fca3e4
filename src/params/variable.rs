//! What a synchronizer knows of a variable.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::DType;
use crate::mesh::{Slice, Window};

/// Describes one parameter tensor of a model by its name, its shape and how it is trained. It holds no values; those
/// are passed separately, as flat `f32` buffers.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Variable {
    /// The name by which ranks, strategies and checkpoints identify the variable.
    pub name: String,
    /// The shape, in row-major order. A *row* is one index of the first axis.
    pub shape: Vec<usize>,
    /// Whether a step touches only a few rows, so that only those need to be sent, as with `nn.Embedding(sparse=True)`.
    pub is_sparse: bool,
    /// Whether the variable is never updated, whatever gradients it is given. A frozen variable needs no gradient
    /// buffer, optimizer state or reduction.
    pub is_frozen: bool,
    /// If it is a slice: the axis, where it starts, and the whole's length.
    #[serde(default)]
    within: Option<[usize; 3]>,
    /// If it is frozen at the weights in a model's files: their type. It is kept in that type alone, and
    /// checkpoints leave it out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) pretrained: Option<DType>,
}

impl Variable {
    /// Creates a dense variable, whose whole gradient is communicated.
    pub fn dense(name: impl Into<String>, shape: impl Into<Vec<usize>>) -> Self {
        Self {
            name: name.into(),
            shape: shape.into(),
            is_sparse: false,
            is_frozen: false,
            within: None,
            pretrained: None,
        }
    }

    /// Creates a sparse variable, such as an embedding table, for which only the rows that a step touches need to be
    /// communicated.
    pub fn sparse(name: impl Into<String>, shape: impl Into<Vec<usize>>) -> Self {
        Self { is_sparse: true, ..Self::dense(name, shape) }
    }

    /// Freezes the variable, as `requires_grad = False` does in PyTorch.
    #[must_use]
    pub fn frozen(self) -> Self {
        Self { is_frozen: true, ..self }
    }

    /// Narrows the variable to `range` along `axis`, which is this rank's slice under tensor parallelism.
    ///
    /// The slices of the ranks of a [`Mesh`](crate::Mesh) must be identical or disjoint, and must cover the whole
    /// variable. Otherwise building the model fails.
    #[must_use]
    pub fn sliced(mut self, axis: usize, range: Range<usize>) -> Self {
        self.shape = self.whole_shape();
        let whole = self.shape.get_mut(axis).map(|len| std::mem::replace(len, range.len()));
        self.within = Some([axis, range.start, whole.unwrap_or(0)])
            .filter(|_| whole.map(|it| 0..it) != Some(range));
        self
    }

    /// Returns where this slice lies within the whole variable, or `None` if the variable is not
    /// [`sliced`](Self::sliced).
    pub fn slice(&self) -> Option<Slice> {
        let [axis, start, _] = self.within?;
        Some(Slice { axis, start, len: self.shape.get(axis).copied().unwrap_or(0) })
    }

    /// Returns the variable's shape before it was [`sliced`](Self::sliced).
    pub fn whole_shape(&self) -> Vec<usize> {
        let mut shape = self.shape.clone();
        if let Some([axis, _, whole]) = self.within.filter(|[axis, ..]| *axis < shape.len()) {
            shape[axis] = whole;
        }
        shape
    }

    #[cfg(feature = "candle")]
    pub(crate) fn whole_size(&self) -> usize {
        self.whole_shape().iter().product()
    }

    pub(crate) fn window(&self) -> Window {
        Window::new(&self.whole_shape(), self.slice())
    }

    /// Returns the number of elements, like `numel()`. For a slice, only the slice's elements count.
    pub fn size(&self) -> usize {
        self.rows().saturating_mul(self.width())
    }

    pub(crate) fn rows(&self) -> usize {
        self.shape.first().copied().unwrap_or(1)
    }

    /// Whether a buffer could hold it.
    pub(crate) fn is_possible(&self) -> bool {
        self.size().max(self.rows()).max(self.width()) <= isize::MAX as usize / 64
    }

    /// Says which of `rows` it does not have.
    pub(crate) fn check_rows(&self, rows: &[usize]) -> Result<(), String> {
        let lacking = rows.iter().find(|&&row| row >= self.rows());
        lacking.map_or(Ok(()), |row| {
            Err(format!("{:?} has {} rows, and no row {row}", self.name, self.rows()))
        })
    }

    /// Those rows of its `values`, end to end.
    pub(crate) fn take_rows(&self, values: &[f32], rows: &[usize]) -> Vec<f32> {
        let width = self.width();
        Vec::from_iter(rows.iter().map(|row| &values[row * width..][..width])).concat()
    }

    /// Its shape as a matrix.
    pub(crate) fn matrix(&self) -> [usize; 2] {
        [self.rows(), self.width()]
    }

    /// The length of a row.
    pub(crate) fn width(&self) -> usize {
        self.shape.iter().skip(1).fold(1, |width, &size| width.saturating_mul(size))
    }
}
