//! Random models and lockstep strategies, against an optimizer in `f64` on the dense mean.

use rankwise::Session;
use rankwise::config::{OptimizerConfig, OptimizerKind};
use rankwise::sync::{
    AllReduceSynchronizer, Node, PSSynchronizer, Replica, Strategy, Synchronizer, Variable,
};

use super::Random;
use crate::support::{cluster, config, in_time, over_tcp, with_config};

pub(crate) const LR: f64 = 0.05;

pub(crate) struct Case {
    pub(crate) seed: u64,
    pub(crate) variables: Vec<Variable>,
    pub(crate) first: Vec<Vec<f32>>,
    pub(crate) strategy: Strategy,
    pub(crate) optimizer: OptimizerConfig,
    /// How many steps each rank takes before it leaves.
    pub(crate) steps: Vec<usize>,
}

impl Case {
    pub(crate) fn new(seed: u64, ranks: usize) -> Self {
        let (mut random, mut variables, mut nodes) = (Random(seed), Vec::new(), Vec::new());
        let share_served = random.below(3);
        for name in ["a", "b", "c", "d", "e"] {
            let shape = Vec::from_iter(
                (0..random.below(4)).map(|_| random.below(30).min(random.below(8) + 1)),
            );
            let (axis, is_sparse) = (random.below(shape.len().max(1)), random.below(3) == 0);
            let count = 1 + random.below(shape.get(axis).map_or(1, |&len| len.max(1)));
            let mut parts = (0..count).map(|_| -> Synchronizer {
                let (group, local_replication) = (random.below(3) as i32, random.below(2) == 0);
                match random.below(2) < share_served {
                    true => PSSynchronizer {
                        local_replication,
                        ..PSSynchronizer::on_rank(random.below(ranks))
                    }
                    .into(),
                    false => AllReduceSynchronizer { group, ..Default::default() }.into(),
                }
            });
            let counts =
                (0..shape.len()).map(|other| if other == axis { count } else { 1 }.to_string());
            nodes.push(match count {
                1 => Node::new(name, parts.next().unwrap()),
                _ => Node::partitioned(name, Vec::from_iter(counts).join(","), parts),
            });
            variables.push(if is_sparse {
                Variable::sparse(name, shape)
            } else {
                Variable::dense(name, shape)
            });
        }
        let mut optimizer = OptimizerConfig::default();
        (optimizer.kind, optimizer.momentum) =
            [(OptimizerKind::AdamW, 0.0), (OptimizerKind::Sgd, 0.0), (OptimizerKind::Sgd, 0.9)]
                [random.below(3)];
        (optimizer.weight_decay, optimizer.clip_norm, optimizer.eps) =
            ([0.0, 0.1][random.below(2)], [0.0, 1.5][random.below(2)], 1e-2);
        let first = variables.iter().map(|variable| random.values(variable.size())).collect();
        let steps = (0..ranks).map(|_| [4, 4, 2, 0][random.below(4)]).collect();
        Self { seed, variables, first, strategy: Strategy::new(nodes), optimizer, steps }
    }

    fn width(&self, variable: usize) -> usize {
        self.variables[variable].shape.iter().skip(1).product()
    }

    /// Some rows with repeats and their gradient, unless the rank does not use the variable.
    pub(crate) fn gradient(
        &self,
        step: usize,
        rank: usize,
        variable: usize,
    ) -> Option<(Vec<usize>, Vec<f32>)> {
        let mut random =
            Random(self.seed * 1_000_000 + (step * 10_000 + rank * 100 + variable) as u64);
        let height = self.variables[variable].shape.first().copied().unwrap_or(1);
        let rows = Vec::from_iter((0..random.below(2 * height + 1)).map(|_| random.below(height)));
        let values = random.values(rows.len() * self.width(variable));
        (random.below(3) > 0).then_some((rows, values))
    }

    /// For each step its norm and the weights after it.
    pub(crate) fn expected(&self) -> Vec<(f64, Vec<Vec<f64>>)> {
        let OptimizerConfig { kind, betas, eps, momentum, weight_decay, clip_norm, .. } =
            self.optimizer;
        let mut weights = Vec::from_iter(
            self.first.iter().map(|it| Vec::from_iter(it.iter().map(|&x| f64::from(x)))),
        );
        let mut states = Vec::from_iter(weights.iter().map(|it| (0, vec![[0.0; 2]; it.len()])));
        let step = |step| {
            let ranks =
                Vec::from_iter((0..self.steps.len()).filter(|&rank| step < self.steps[rank]));
            let mut means = vec![None; weights.len()];
            for (variable, mean) in means.iter_mut().enumerate() {
                for (rows, values) in
                    ranks.iter().filter_map(|&rank| self.gradient(step, rank, variable))
                {
                    let (mean, width) = (
                        mean.get_or_insert(vec![0.0; weights[variable].len()]),
                        self.width(variable),
                    );
                    for (index, value) in values.into_iter().enumerate() {
                        mean[rows[index / width] * width + index % width] +=
                            f64::from(value) / ranks.len() as f64;
                    }
                }
            }
            let norm = means.iter().flatten().flatten().map(|x: &f64| x * x).sum::<f64>().sqrt();
            let scale = if clip_norm > 0.0 { (clip_norm / (norm + 1e-6)).min(1.0) } else { 1.0 };
            for (variable, mean) in
                means.into_iter().enumerate().filter_map(|(i, mean)| Some((i, mean?)))
            {
                let decay =
                    if self.variables[variable].shape.len() > 1 { weight_decay } else { 0.0 };
                let (count, moments) = &mut states[variable];
                *count += 1;
                for ((weight, [m, v]), g) in weights[variable].iter_mut().zip(moments).zip(mean) {
                    let g = g * scale;
                    if kind == OptimizerKind::Sgd {
                        *m = momentum * *m + g + decay * *weight;
                        *weight -= LR * *m;
                    } else {
                        (*m, *v) = (
                            betas[0] * *m + (1.0 - betas[0]) * g,
                            betas[1] * *v + (1.0 - betas[1]) * g * g,
                        );
                        let [m, v] = [
                            *m / (1.0 - betas[0].powi(*count)),
                            *v / (1.0 - betas[1].powi(*count)),
                        ];
                        *weight -= LR * (decay * *weight + m / (v.sqrt() + eps));
                    }
                }
            }
            (norm, weights.clone())
        };
        (0..self.steps.iter().copied().max().unwrap()).map(step).collect()
    }
}

pub(crate) fn assert_near(seed: u64, actual: &[f32], expected: &[f64]) {
    assert_eq!(actual.len(), expected.len());
    let is_near = actual
        .iter()
        .zip(expected)
        .all(|(&a, e)| (f64::from(a) - e).abs() < 2e-5 * (1.0 + e.abs()));
    assert!(is_near, "seed {seed}: {actual:?} is not {expected:?}");
}

/// Trains one case on this rank, checks each step, and returns the bits of the final weights.
pub(crate) fn check(session: &Session, seed: u64) -> Vec<u32> {
    let (rank, case) = (session.rank(), Case::new(seed, session.world_size()));
    let expected = case.expected();
    let near = |actual: &[f32], expected: &[f64]| assert_near(seed, actual, expected);
    // Each rank lists the variables in its own order, and has its own first values.
    let listed = Vec::from_iter((0..5).map(|index| (index + rank) % 5));
    let own = |&index: &usize| {
        let values = case.first[index].iter().map(|value| value + rank as f32);
        (case.variables[index].clone(), values.collect())
    };
    let mut replica =
        Replica::new(session.world(), listed.iter().map(own), &case.strategy, &case.optimizer)
            .unwrap();
    for (step, (norm, weights)) in expected.iter().enumerate().take(case.steps[rank]) {
        for (own, &variable) in listed.iter().enumerate() {
            if let Some((rows, values)) = case.gradient(step, rank, variable) {
                replica.add_rows(own, &rows, &values).unwrap();
                replica.ready(own);
            }
        }
        replica.add_loss(step as f64 * 3.0, 3.0);
        let update = replica.step(LR).unwrap();
        near(&[update.grad_norm as f32], &[*norm]);
        let workers = case.steps.iter().filter(|&&steps| step < steps).count();
        assert_eq!((update.workers, update.loss, update.lead), (workers, Some(step as f64), 0));
        for (own, &variable) in listed.iter().enumerate() {
            let (rows, width) = (
                case.gradient(step + 1, rank, variable).unwrap_or_default().0,
                case.width(variable),
            );
            let wanted =
                Vec::from_iter(rows.iter().map(|row| &weights[variable][row * width..][..width]));
            near(&replica.rows(own, &rows).unwrap(), &wanted.concat());
            near(replica.values(own).unwrap(), &weights[variable]);
        }
    }
    replica.leave().unwrap();
    let last = (0..5).map(|variable| replica.values((variable + 5 - rank % 5) % 5).unwrap());
    if let Some((_, weights)) = expected.last() {
        last.clone().zip(weights).for_each(|(actual, expected)| near(actual, expected));
    }
    last.flatten().map(|value| value.to_bits()).collect()
}

#[test]
fn any_lockstep_strategy_gives_the_dense_mean_with_the_same_bits_on_every_transport() {
    let cases = |session: Session| Vec::from_iter((0..40).map(|seed| check(&session, seed)));
    for ranks in [1, 2, 5] {
        let in_memory = with_config(config(ranks), cases);
        assert!(in_memory.iter().all(|bits| *bits == in_memory[0]));

        let mut tight = over_tcp(config(ranks));
        (tight.collective.bytes_per_pack, tight.collective.max_queued_bytes) = (64, 4096);
        assert!(with_config(tight, cases) == in_memory);

        let hosts = cluster(&format!("cluster.world_size = {ranks}\nsim.ranks_per_host = 2"));
        let report = in_time(move || hosts.run_blocking(cases)).unwrap();
        assert!(report.results().map(|(_, bits)| bits).eq(&in_memory));
    }
}
