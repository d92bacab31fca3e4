//! How a model's layers are divided into the stages of a pipeline.

use std::ops::Range;

use super::architecture::{Architecture, EMBEDDING, layer_of};
use crate::config::PipelineParallelConfig;
use crate::sync::Variable;
use crate::train::{Error, Result};

/// The first stage also has the embedding, and the last the output layer. Stage `s` is on rank `s % ranks`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Stages {
    /// Each stage's layers, which may be none.
    pub(crate) layers: Vec<Range<usize>>,
    ranks: usize,
    is_tied: bool,
}

impl Stages {
    /// The whole model as one stage.
    pub(crate) fn single(model: &Architecture) -> Self {
        Self {
            layers: Vec::from_iter(std::iter::once(0..model.layers)),
            ranks: 1,
            is_tied: model.is_tied,
        }
    }

    /// Balances the ranks, and then each one's stages, by their multiplications for rows of `row_len` tokens.
    pub(crate) fn new(
        model: &Architecture,
        config: &PipelineParallelConfig,
        row_len: usize,
    ) -> Result<Self> {
        let (ranks, count) = (config.pp_size, config.pp_size * config.stages_per_rank());
        if ranks > model.layers + 2 {
            let problem = format!(
                "it is {ranks}, and the model has only {} layers beside its embedding and its output layer",
                model.layers
            );
            return Err(Error::setting("pipeline_parallel.pp_size", problem));
        }
        let attention =
            |layer| model.keys_seen(layer, row_len) * 2.0 * model.heads.output_width() as f64;
        let attention = (0..model.layers).map(attention).sum::<f64>() / model.layers as f64;
        let of_layer = (model.layer_weights() + attention as usize) as u128;
        let (mut of_ranks, mut of_stages) = (vec![0; ranks], vec![0; count]);
        for (stage, cost) in [(0, model.hidden), (count - 1, model.vocabulary * model.hidden)] {
            of_ranks[stage % ranks] += cost as u128;
            of_stages[stage] += cost as u128;
        }
        let mut counts = vec![0; count];
        for _ in 0..model.layers {
            // Of equal stages the last wins, since it holds the fewest activations.
            let lightest = (0..count)
                .rev()
                .min_by_key(|&it| (of_ranks[it % ranks], of_stages[it]))
                .unwrap_or(0);
            of_ranks[lightest % ranks] += of_layer;
            of_stages[lightest] += of_layer;
            counts[lightest] += 1;
        }
        let layers = counts.into_iter().scan(0, |end, count| {
            *end += count;
            Some(*end - count..*end)
        });
        Ok(Self { layers: layers.collect(), ranks, is_tied: model.is_tied })
    }

    pub(crate) fn last(&self) -> usize {
        self.layers.len() - 1
    }

    pub(crate) fn of_rank(&self, rank: usize) -> impl Iterator<Item = usize> + use<> {
        (rank..self.layers.len()).step_by(self.ranks)
    }

    /// Each stage's part of these variables, in their order. The last has a copy of a tied embedding at its end.
    pub(crate) fn divide(&self, variables: &[Variable]) -> Vec<Vec<Variable>> {
        let mut stages = vec![Vec::new(); self.layers.len()];
        for variable in variables {
            let stage = match layer_of(&variable.name) {
                Some(layer) => self.layers.partition_point(|it| it.end <= layer),
                None if variable.name == EMBEDDING => 0,
                None => self.last(),
            };
            stages[stage].push(variable.clone());
        }
        let tied =
            variables.iter().find(|it| it.name == EMBEDDING && self.is_tied && self.ranks > 1);
        stages[self.last()].extend(tied.cloned());
        stages
    }

    /// Each rank's part of these variables, stage after stage.
    pub(crate) fn by_rank(&self, variables: &[Variable]) -> Vec<Vec<Variable>> {
        let mut ranks = vec![Vec::new(); self.ranks];
        for (stage, own) in self.divide(variables).into_iter().enumerate() {
            ranks[stage % self.ranks].extend(own);
        }
        ranks
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::config::PipelineSchedule;

    #[test]
    fn an_output_layer_as_costly_as_eight_layers_takes_their_place() {
        let config = json!({
            "model_type": "llama", "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30,
            "num_attention_heads": 9, "num_key_value_heads": 3, "vocab_size": 49152,
        });
        let model = Architecture::from_json(config.as_object().unwrap()).unwrap();
        let counts = |pp_size, schedule, row_len| {
            let config = PipelineParallelConfig { pp_size, schedule, virtual_stages: None };
            Vec::from_iter(
                Stages::new(&model, &config, row_len).unwrap().layers.iter().map(Range::len),
            )
        };
        assert_eq!(counts(2, PipelineSchedule::OneForwardOneBackward, 16), [19, 11]);
        assert_eq!(counts(2, PipelineSchedule::Interleaved, 16), [9, 9, 10, 2]);
        assert_eq!(counts(6, PipelineSchedule::OneForwardOneBackward, 16), [6, 6, 6, 6, 6, 0]);
        // In long rows, attention makes the layers cost more.
        assert_eq!(counts(2, PipelineSchedule::OneForwardOneBackward, 1 << 15), [16, 14]);
    }
}
