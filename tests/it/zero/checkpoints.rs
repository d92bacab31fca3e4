//! Checkpoints of named buffers.

use std::fs;
use std::path::{Path, PathBuf};

use rankwise::checkpoint::{self, Checkpoints, Progress, State};
use rankwise::sim::{Fault, Simulation};
use rankwise::sync::{Replica, Strategy, Variable};
use rankwise::zero::Sharded;
use rankwise::{Error, Session};

use crate::support::random::Random;
use crate::support::{assert_says, data, in_time, on_ranks, settings};

fn variables() -> [Variable; 3] {
    [
        Variable::sparse("table", [7, 3]),
        Variable::dense("scale", []),
        Variable::dense("unused", [2]),
    ]
}

enum Model {
    Replica(Box<Replica>),
    Sharded(Box<Sharded>),
}

impl Model {
    /// With AdamW, and all weights at `first`.
    fn new(session: &Session, overrides: &str, first: f32) -> Self {
        let (config, world) =
            (settings(&format!("zero.keep_whole=4 {overrides}")), session.world());
        if config.is_sharded() {
            let load = |_, range: std::ops::Range<usize>| Ok::<_, Error>(vec![first; range.len()]);
            return Self::Sharded(Box::new(
                Sharded::new(world, &variables(), &config, load).unwrap(),
            ));
        }
        let strategy = Strategy::for_group(&config.sync, &variables(), world).unwrap();
        let values = variables().map(|variable| (variable.clone(), vec![first; variable.size()]));
        Self::Replica(Box::new(Replica::new(world, values, &strategy, &config.optimizer).unwrap()))
    }

    fn state(&mut self) -> State<'_> {
        match self {
            Self::Replica(replica) => (&mut **replica).into(),
            Self::Sharded(sharded) => (&mut **sharded).into(),
        }
    }

    /// All ranks have the same gradients, so that their number does not matter. It returns the weights.
    fn train(&mut self, steps: std::ops::Range<u64>) -> Vec<f32> {
        macro_rules! train {
            ($state:ident) => {{
                for step in steps {
                    $state.add(0, &Random(step).values(21)).unwrap();
                    $state.add(1, &Random(step + 100).values(1)).unwrap();
                    $state.step(0.1).unwrap();
                }
                [0, 1, 2].map(|variable| $state.values(variable).unwrap().to_vec()).concat()
            }};
        }
        match self {
            Self::Replica(replica) => train!(replica),
            Self::Sharded(sharded) => train!(sharded),
        }
    }

    fn leave(self) {
        if let Self::Replica(mut replica) = self {
            replica.leave().unwrap();
        }
    }
}

const LAYOUTS: [(usize, &str); 6] = [
    (3, "zero.stage=3 offload.params=disk offload.optimizer=cpu"),
    (2, "zero.stage=1"),
    (4, "offload.optimizer=disk"),
    (1, ""),
    (3, "sync.builder=uneven-partitioned-ps sync.servers=[2,1]"),
    (2, "sync.compressor=horovod-ef"),
];

/// Saves after three steps, and returns the checkpoint and the weights after six.
fn save(folder: &Path, (ranks, layout): (usize, &'static str)) -> (PathBuf, Vec<f32>) {
    let checkpoints = Checkpoints::new(folder);
    let results = on_ranks(ranks, move |session| {
        let (mut model, mut progress) = (Model::new(&session, layout, 1.0), Progress::new(3, 36));
        progress.user_bytes = vec![b'x'; session.rank()];
        model.train(0..3);
        let saved = (checkpoints.save(model.state(), &progress).unwrap(), model.train(3..6));
        model.leave();
        saved
    });
    results[0].clone()
}

fn resume(
    folder: &Path,
    (ranks, layout): (usize, &'static str),
) -> rankwise::Result<(Vec<Progress>, Vec<f32>)> {
    let folder = folder.to_owned();
    let results = on_ranks(ranks, move |session| {
        let mut model = Model::new(&session, layout, -5.0);
        let loaded = checkpoint::load(&folder, model.state());
        assert!(loaded.is_ok() || model.train(0..0) == [-5.0; 24]);
        let weights = model.train(3..6);
        model.leave();
        loaded.map(|progress| (progress, weights))
    });
    assert!(results.iter().all(|result| *result == results[0]));
    results[0].clone()
}

#[track_caller]
fn assert_within(actual: &[f32], expected: &[f32], tolerance: f32) {
    assert!(
        actual.iter().zip(expected).all(|(a, e)| (a - e).abs() <= tolerance),
        "{actual:?} is not {expected:?}"
    );
}

#[test]
fn a_checkpoint_loads_on_any_layout_and_gives_the_same_bits_on_its_own() {
    for from in LAYOUTS {
        let folder = tempfile::tempdir().unwrap();
        let (checkpoint, uninterrupted) = save(folder.path(), from);
        for to in LAYOUTS {
            let (progress, weights) = resume(&checkpoint, to).unwrap();
            let is_compressed = [from, to].iter().any(|(_, layout)| layout.contains("horovod"));
            assert_within(
                &weights,
                &uninterrupted,
                if from == to {
                    0.0
                } else if is_compressed {
                    1e-3
                } else {
                    1e-6
                },
            );
            let kept = progress.iter().map(|it| (it.step, it.data_position, it.user_bytes.len()));
            assert!(kept.eq((0..from.0).map(|rank| (3, 36, rank))));
        }
    }
}

#[test]
fn a_save_in_the_background_has_the_files_of_a_blocking_one_while_training_goes_on() {
    let files = |checkpoint: &Path| {
        let paths = fs::read_dir(checkpoint).unwrap().map(|entry| entry.unwrap().path());
        let file = |path: PathBuf| (path.file_name().unwrap().to_owned(), fs::read(path).unwrap());
        std::collections::BTreeMap::from_iter(paths.map(file))
    };
    for (ranks, layout) in LAYOUTS {
        let [one, other] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let (blocking, uninterrupted) = save(one.path(), (ranks, layout));
        let checkpoints = Checkpoints::new(other.path()).keep(3);
        let saved = on_ranks(ranks, move |session| {
            let (mut model, mut progress) =
                (Model::new(&session, layout, 1.0), Progress::new(3, 36));
            progress.user_bytes = vec![b'x'; session.rank()];
            model.train(0..3);
            let first = checkpoints.async_save(model.state(), &progress).unwrap();
            assert_eq!(model.train(3..6), uninterrupted);
            // Nobody waits for this one, and the next must not clear its draft away.
            drop(checkpoints.async_save(model.state(), &progress).unwrap());
            let third = checkpoints.save(model.state(), &progress).unwrap();
            assert!(files(&third.with_file_name("checkpoint-000002")) == files(&third));
            model.leave();
            first.wait().unwrap()
        });
        assert!(saved.iter().all(|it| files(it) == files(&blocking)), "{layout}");
    }
}

#[test]
fn a_save_that_fails_in_the_background_tells_all_ranks_and_training_goes_on() {
    let folder = tempfile::tempdir().unwrap();
    let checkpoints = Checkpoints::new(folder.path());
    on_ranks(2, move |session| {
        let mut model = Model::new(&session, "zero.stage=1", [1.0, f32::NAN][session.rank()]);
        let saving = checkpoints.async_save(model.state(), &Progress::default()).unwrap();
        assert_says(saving.wait().unwrap_err(), &["is not finite"]);
        assert_eq!(model.train(0..1).len(), 24);
    });
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
}

#[test]
fn clearing_fails_if_a_checkpoint_stays() {
    let folder = tempfile::tempdir().unwrap();
    // The second takes the name that the first would get on its way out.
    for name in ["checkpoint-000001", "checkpoint-000001.partial/full"] {
        fs::create_dir_all(folder.path().join(name)).unwrap();
    }
    let cleared = Checkpoints::new(folder.path()).clear();
    assert_says(cleared.unwrap_err(), &["checkpoint-000001", "could not be removed"]);
}

#[test]
fn a_rank_that_never_comes_to_a_save_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let checkpoints = Checkpoints::new(folder.path());
    let body = move |session: Session| {
        let mut model = Model::new(&session, "zero.stage=1", 1.0);
        if session.rank() == 1 {
            return session.sleep(std::time::Duration::from_secs(100)).wait();
        }
        checkpoints.save(model.state(), &Progress::default()).map(drop)
    };
    let cluster = Simulation::from_config(&settings("cluster.world_size=2"));
    let report = in_time(move || cluster.run_blocking(body)).unwrap();
    let outcome = report.results().next().unwrap().1;
    assert!(matches!(outcome, Err(Error::Timeout { waiting_for, .. }) if waiting_for == &[1]));
}

#[test]
fn a_hosts_cache_gets_the_loaded_weights() {
    let folder = tempfile::tempdir().unwrap();
    let (checkpoint, uninterrupted) = save(folder.path(), LAYOUTS[0]);
    let body = move |session: Session| {
        let mut model = Model::new(&session, "sync.builder=ps sync.local_replication=true", -5.0);
        checkpoint::load(&checkpoint, model.state()).unwrap();
        assert!(!model.train(0..0).contains(&-5.0));
        assert_within(&model.train(3..6), &uninterrupted, 1e-6);
        model.leave();
    };
    let hosts = Simulation::from_config(&settings("cluster.world_size=4 sim.ranks_per_host=2"));
    assert_eq!(in_time(move || hosts.run_blocking(body)).unwrap().results().count(), 4);
}

#[test]
fn each_version_still_loads() {
    let expected = save(tempfile::tempdir().unwrap().path(), LAYOUTS[5]).1;
    for name in ["checkpoint-v1", "checkpoint-v2"] {
        let (progress, weights) = resume(&data(name), LAYOUTS[5]).unwrap();
        assert_eq!((&weights, &progress[1].user_bytes[..]), (&expected, &b"x"[..]));
    }
}

#[cfg(feature = "candle")]
#[test]
fn its_files_are_safetensors_by_name() {
    let tensors = candle_core::safetensors::load(
        data("checkpoint-v1/weights-0.safetensors"),
        &candle_core::Device::Cpu,
    )
    .unwrap();
    assert_eq!(tensors["table"].dims(), [7, 3]);
    assert_eq!(tensors["unused"].to_vec1::<f32>().unwrap(), [1.0; 2]);
}

#[test]
fn any_damaged_file_is_named_and_nothing_is_replaced() {
    let folder = tempfile::tempdir().unwrap();
    let (checkpoint, _) = save(folder.path(), LAYOUTS[0]);
    for file in fs::read_dir(&checkpoint).unwrap().map(|entry| entry.unwrap().path()) {
        let (whole, name) = (fs::read(&file).unwrap(), file.file_name().unwrap().to_str().unwrap());
        let flipped = [0, whole.len() / 2, whole.len().saturating_sub(2)].map(|place| {
            let mut bytes = whole.clone();
            bytes[place] ^= 1;
            Some(bytes)
        });
        for damage in flipped.into_iter().chain([Some(whole[..whole.len() / 2].to_vec()), None]) {
            damage.map_or_else(|| fs::remove_file(&file), |bytes| fs::write(&file, bytes)).unwrap();
            assert_says(resume(&checkpoint, LAYOUTS[1]).unwrap_err(), &[name]);
        }
        fs::write(&file, whole).unwrap();
    }
    assert_says(resume(&checkpoint, (2, "optimizer.kind=sgd")).unwrap_err(), &["adamw", "sgd"]);
    on_ranks(1, move |session| {
        for (variable, said) in [
            (Variable::dense("table", [3, 7]), "has the shape [7, 3] there"),
            (variables()[0].clone(), "no variable \"scale\""),
        ] {
            let mut other = Replica::new(
                session.world(),
                [(variable, vec![0.0; 21])],
                &Strategy::default(),
                &Default::default(),
            )
            .unwrap();
            assert_says(checkpoint::load(&checkpoint, &mut other).unwrap_err(), &[said]);
        }
    });
}

#[test]
fn a_crash_at_any_call_of_a_save_leaves_a_whole_checkpoint() {
    let mut steps_found = std::collections::BTreeSet::new();
    let expected = save(tempfile::tempdir().unwrap().path(), LAYOUTS[1]).1;
    for (victim, call) in (0..2).flat_map(|rank| (20..85).map(move |call| (rank, call))) {
        let folder = tempfile::tempdir().unwrap();
        let checkpoints = Checkpoints::new(folder.path()).keep(1);
        let own = checkpoints.clone();
        let body = move |session: Session| {
            // The survivor's calls fail.
            let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
                let mut model = Model::new(&session, LAYOUTS[1].1, 1.0);
                for step in 0..3 {
                    model.train(step..step + 1);
                    own.save(model.state(), &Progress::new(step + 1, 0)).unwrap();
                }
            }));
        };
        in_time(move || {
            Simulation::new(2, call as u64)
                .fault(Fault::crash(victim).at_call(call))
                .run_blocking(body)
        })
        .unwrap();
        let Some(latest) = checkpoints.latest().unwrap() else {
            assert!(call < 45, "the first checkpoint was lost by call {call}");
            continue;
        };
        let expected = expected.clone();
        steps_found.extend(on_ranks(1, move |session| {
            let mut model = Model::new(&session, "", 0.0);
            let step = checkpoint::load(&latest, model.state()).unwrap()[0].step;
            assert_within(&model.train(step..6), &expected, 1e-6);
            step
        }));
    }
    assert!(steps_found.into_iter().eq([1, 2, 3]));
}
