//! A user's own candle model, against candle's optimizer on the whole batch.

use candle_core::{DType, Device, Tensor};
use candle_nn::{AdamW, Embedding, Linear, Module, Optimizer, VarBuilder, VarMap};
use rankwise::config::{OptimizerConfig, SyncConfig};
use rankwise::nn::{self, DataParallel, Synchronized};
use rankwise::sync::{Builder, Strategy};

use crate::support::{assert_says, on_ranks};

const SPARSE: [&str; 1] = ["table.weight"];

struct Model(VarMap, Embedding, Linear);

impl Model {
    fn new() -> Self {
        let map = VarMap::new();
        let builder = VarBuilder::from_varmap(&map, DType::F32, &Device::Cpu);
        let table = candle_nn::embedding(20, 4, builder.pp("table")).unwrap();
        let head = candle_nn::linear(4, 3, builder.pp("head")).unwrap();
        Self(map, table, head)
    }

    fn loss(&self, ids: &[usize]) -> Tensor {
        let ids = Tensor::from_iter(ids.iter().map(|&id| id as u32), &Device::Cpu).unwrap();
        self.2.forward(&self.1.forward(&ids).unwrap()).unwrap().sqr().unwrap().mean_all().unwrap()
    }

    fn tensors(&self) -> [&Tensor; 3] {
        [self.1.embeddings(), self.2.weight(), self.2.bias().unwrap()]
    }

    fn weights(&self) -> Vec<f32> {
        self.tensors().map(|it| it.flatten_all().unwrap().to_vec1::<f32>().unwrap()).concat()
    }

    /// A copy that has taken the steps of all three ranks' batches together.
    fn trained_alone(&self) -> Vec<f32> {
        let mut copy = Self::new();
        let names = ["table.weight", "head.weight", "head.bias"];
        copy.0.set(names.into_iter().zip(self.tensors())).unwrap();
        let mut optimizer = AdamW::new(copy.0.all_vars(), adamw()).unwrap();
        for step in 0..5 {
            optimizer
                .backward_step(&copy.loss(&[0, 1, 2].map(|rank| batch(step, rank)).concat()))
                .unwrap();
        }
        copy.weights()
    }

    #[track_caller]
    fn assert_has(&self, expected: &[f32]) {
        assert!(
            self.weights().iter().zip(expected).all(|(a, e)| (a - e).abs() < 2e-5),
            "{expected:?}"
        );
    }
}

fn adamw() -> candle_nn::ParamsAdamW {
    candle_nn::ParamsAdamW { lr: 0.05, eps: 1e-3, weight_decay: 0.0, ..Default::default() }
}

fn batch(step: usize, rank: usize) -> [usize; 3] {
    [step, (7 * step + 3 * rank) % 20, step]
}

#[test]
fn a_users_model_trains_by_any_builder() {
    on_ranks(3, |session| {
        let mut optimizer = OptimizerConfig::default();
        optimizer.eps = adamw().eps;
        for (builder, pulls_rows) in [
            (Builder::Parallax, true),
            (Builder::UnevenPartitionedPS, false),
            (Builder::PartitionedAR, true),
        ] {
            let (model, mut sync) = (Model::new(), SyncConfig::from(builder));
            sync.servers = if builder == Builder::PartitionedAR { vec![] } else { vec![2, 1] };
            let variables = nn::variables(&model.0, &SPARSE).unwrap();
            let strategy = Strategy::for_group(&sync, &variables, session.world()).unwrap();
            let mut trainer =
                Synchronized::new(session.world(), &model.0, &SPARSE, &strategy, &optimizer)
                    .unwrap();
            let expected = model.trained_alone();
            for ids in (0..5).map(|step| batch(step, session.rank())) {
                if pulls_rows {
                    trainer.pull_rows(SPARSE[0], &ids).unwrap();
                }
                trainer.backward_step(&model.loss(&ids), adamw().lr).unwrap();
            }
            trainer.leave().unwrap();
            model.assert_has(&expected);
        }
    });
}

#[test]
fn a_users_optimizer_takes_a_strategy_of_all_reduces() {
    on_ranks(3, |session| {
        let model = Model::new();
        assert_says(
            nn::variables(&model.0, &["tabel"]).unwrap_err(),
            &["\"tabel\"", "no such variable"],
        );
        let variables = nn::variables(&model.0, &SPARSE).unwrap();
        let strategy = Strategy::for_group(
            &Builder::RandomAxisPartitionAR.into(),
            &variables,
            session.world(),
        )
        .unwrap();
        let mut parallel =
            DataParallel::with_strategy(session.world(), &model.0, &SPARSE, &strategy).unwrap();
        let (expected, mut optimizer) =
            (model.trained_alone(), AdamW::new(model.0.all_vars(), adamw()).unwrap());
        for step in 0..5 {
            optimizer
                .step(&parallel.backward(&model.loss(&batch(step, session.rank()))).unwrap())
                .unwrap();
        }
        model.assert_has(&expected);
    });
}
