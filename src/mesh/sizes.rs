//! How many ranks lie along each axis, and which.

use super::Axis;
use crate::config::refuse;
use crate::{Config, Result};

/// As in Megatron-LM, adjacent ranks differ along the tensor axis. Context, data and pipeline follow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Sizes {
    pub(crate) tensor: usize,
    pub(crate) context: usize,
    pub(crate) data: usize,
    pub(crate) pipeline: usize,
}

/// The `size` ranks of a group, which are `stride` apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Line {
    pub(crate) size: usize,
    pub(crate) stride: usize,
}

impl Line {
    /// Those of the group that has `rank`.
    pub(crate) fn through(self, rank: usize) -> impl Iterator<Item = usize> {
        let first = rank - rank / self.stride % self.size * self.stride;
        (0..self.size).map(move |place| first + place * self.stride)
    }
}

impl Sizes {
    /// The data axis gets the ranks that the settings leave.
    pub(crate) fn of(config: &Config, ranks: usize) -> Result<Self> {
        let axes = [
            ("tensor_parallel.tp_size", config.tensor_parallel.tp_size),
            ("context_parallel.cp_size", config.context_parallel.cp_size),
            ("pipeline_parallel.pp_size", config.pipeline_parallel.pp_size),
        ];
        let mut data = ranks;
        for (key, size) in axes {
            if !data.is_multiple_of(size) {
                let over = match ranks / data {
                    1 => String::new(),
                    taken => format!(" over the {taken} ranks of the axes before it"),
                };
                let problem =
                    format!("it is {size}, which does not divide the world size {ranks}{over}");
                return Err(refuse(key, problem));
            }
            data /= size;
        }
        let [tensor, context, pipeline] = axes.map(|(_, size)| size);
        Ok(Self { tensor, context, data, pipeline })
    }

    pub(crate) fn along(self, axis: Axis) -> Line {
        let Self { tensor, context, data, pipeline } = self;
        let (size, stride) = match axis {
            Axis::Tensor => (tensor, 1),
            Axis::Context => (context, tensor),
            Axis::Data => (data, tensor * context),
            Axis::Pipeline => (pipeline, tensor * context * data),
        };
        Line { size, stride }
    }

    /// The ranks that hold the same parameters.
    pub(crate) fn data_and_context(self) -> Line {
        Line { size: self.data * self.context, stride: self.tensor }
    }
}
