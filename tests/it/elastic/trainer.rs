//! The real trainer in the simulator, with faults at chosen moments.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rankwise::checkpoint::{self, Checkpoints};
use rankwise::sim::{Fault, Report, Simulation};
use rankwise::train::{Setup, Step, Trainer};
use rankwise::{Config, Session};
use serde_json::Value;

use crate::support::training::{figures, json_figures, reference_settings, train_with};
use crate::support::{assert_says, in_time};
use crate::tensor::spelled;

pub(super) const STEPS: usize = 5;
const SETTINGS: &str = "train.reproducible=true train.global_batch=4 train.steps=5 zero.keep_whole=256 \
                        data.shuffle=true optimizer.schedule=cosine cluster.join_timeout=40s";

/// How a rank's run has ended.
#[derive(Debug, Default)]
pub(super) struct End {
    pub(super) steps: Vec<Step>,
    /// Those of them that it reported as the leader.
    led: Vec<usize>,
    pub(super) is_stopped: bool,
    has_left: bool,
}

pub(super) type Ends = Report<Result<End, String>>;

/// The weights and the figures of a run on fixed ranks.
pub(super) struct Undisturbed(Vec<u8>, Vec<[f64; 2]>);

impl Undisturbed {
    pub(super) fn of(settings: &str) -> Self {
        let output = tempfile::tempdir().unwrap();
        let own = format!("ranks=1 {settings} train.output={}", output.path().display());
        let steps = train_with(&spelled(&format!("{SETTINGS} {own}"))).unwrap();
        Self(weights(output.path()), figures(&steps))
    }

    pub(super) fn is_in(&self, output: &Path) -> bool {
        let lines = std::fs::read_to_string(output.join("metrics.jsonl")).unwrap();
        let lines = lines.lines().map(|line| line.parse::<Value>().unwrap());
        let steps = Vec::from_iter(lines.filter(|line| line["step"] != 0));
        weights(output) == self.0 && json_figures(&steps) == self.1
    }

    pub(super) fn has(&self, step: &Step) -> bool {
        self.1[step.step - 1] == [step.loss, step.grad_norm]
    }
}

fn weights(output: &Path) -> Vec<u8> {
    let files = ["model.safetensors", "adapter_model.safetensors"];
    files.iter().find_map(|it| std::fs::read(output.join(it)).ok()).unwrap()
}

pub(super) fn config(settings: &str, output: &Path) -> Config {
    let all =
        format!("{SETTINGS} elastic.min_ranks=2 train.output={} {settings}", output.display());
    reference_settings(&Vec::from_iter(spelled(&all).split_whitespace())).unwrap()
}

/// A user's loop. `after_step` says whether the rank is then asked to stop.
fn train(
    session: &Session,
    config: &Config,
    after_step: &dyn Fn(&Session, usize) -> bool,
) -> rankwise::train::Result<End> {
    let (mut trainer, mut end) = (Trainer::new(session, config)?, End::default());
    let is_asked = Arc::new(AtomicBool::new(false));
    trainer.stop_when(is_asked.clone())?;
    if trainer.steps_done() == 0 {
        trainer.evaluate()?;
    }
    while let Some(step) = trainer.step()? {
        end.led.extend(trainer.is_leader().then_some(step.step));
        is_asked.fetch_or(after_step(session, step.step), Ordering::Relaxed);
        end.steps.push(step);
    }
    if !trainer.is_stopped() {
        trainer.save()?;
    }
    Ok(End { is_stopped: trainer.is_stopped(), has_left: trainer.has_left(), ..end })
}

pub(super) fn simulate(
    config: Config,
    faults: Vec<Fault>,
    after_step: impl Fn(&Session, usize) -> bool + Send + Sync + 'static,
) -> Ends {
    let simulation = faults.into_iter().fold(Simulation::from_config(&config), Simulation::fault);
    let run = move |session| train(&session, &config, &after_step).map_err(|it| it.to_string());
    in_time(move || simulation.run_blocking(run)).unwrap_or_else(|error| panic!("{error}"))
}

fn seconds(seconds: f64) -> Duration {
    Duration::from_secs_f64(seconds)
}

/// Each step takes a second, so that a fault at 2.5 s comes after the third.
fn slowly(session: &Session, _: usize) -> bool {
    session.sleep(seconds(1.0)).wait().is_err()
}

fn crash(rank: usize, at: f64) -> Fault {
    Fault::crash(rank).at(seconds(at))
}

fn join(at: f64) -> Fault {
    Fault::join().at(seconds(at))
}

fn end(ends: &Ends, rank: usize) -> &End {
    ends.outcomes[rank].returned().unwrap().as_ref().unwrap()
}

fn failure(ends: &Ends, rank: usize) -> &str {
    ends.outcomes[rank].returned().unwrap().as_ref().unwrap_err()
}

fn sizes(end: &End) -> Vec<usize> {
    end.steps.iter().map(|step| step.world_size).collect()
}

/// Runs it slowly, and checks that its output is that of an undisturbed run.
#[track_caller]
fn healed(undisturbed: &Undisturbed, settings: &str, faults: Vec<Fault>) -> Ends {
    let output = tempfile::tempdir().unwrap();
    let ends = simulate(config(settings, output.path()), faults, slowly);
    assert!(undisturbed.is_in(output.path()), "{settings}: {:?}", ends.outcomes);
    ends
}

#[test]
fn a_job_that_loses_its_leader_and_another_and_gains_two_ends_with_the_same_bytes() {
    let undisturbed = Undisturbed::of("");
    let tiers = "zero.stage=3 offload.params=cpu offload.grads=disk offload.optimizer=disk";
    let streams = "zero.stage=2 cluster.device=cuda offload.optimizer=cpu";
    for layout in ["", "zero.stage=1", "zero.stage=3", tiers, streams] {
        let faults = vec![crash(0, 0.5), crash(2, 1.5), join(2.5), join(2.5)];
        let ends = healed(&undisturbed, &format!("ranks=4 {layout}"), faults);
        assert_eq!(sizes(end(&ends, 1)), [4, 3, 2, 4, 4], "{layout}");
        assert_eq!((&end(&ends, 1).led[..], sizes(end(&ends, 5))), (&[2, 3, 4, 5][..], vec![4, 4]));
        let stats = ends.stats.total().elastic;
        assert!((stats.losses, stats.leaves, stats.joins) == (2, 0, 2), "{stats:?}");
        assert!((3..5).contains(&stats.lost_time.as_secs()), "{stats:?}");
    }
}

#[test]
fn adapters_frozen_weights_and_bf16_move_too() {
    let fresh = "model.path=none model.hidden_size=8 model.num_hidden_layers=1 \
                 model.num_attention_heads=2 model.vocab_size=256 train.freeze=model.embed_tokens.weight";
    for model in ["lora.rank=2 lora.dropout=0.3", "train.precision=bf16", fresh] {
        for stage in [1, 3] {
            let settings = format!("{model} ranks=3 zero.stage={stage}");
            healed(&Undisturbed::of(model), &settings, vec![crash(1, 0.5), join(2.5)]);
        }
    }
}

#[test]
fn ranks_beyond_the_most_and_the_peers_of_a_lost_one_wait_as_spares() {
    let ends = healed(
        &Undisturbed::of(""),
        "ranks=4 zero.stage=3 elastic.max_ranks=3",
        vec![crash(1, 1.5)],
    );
    assert_eq!(sizes(end(&ends, 3)), [3; STEPS]);
    assert_eq!(ends.stats.ranks[&3].compute["optimizer"].spans, 3);

    let undisturbed = Undisturbed::of("ranks=2 tp=2 sp=true");
    for layout in ["ranks=4", "ranks=4 zero.stage=3"] {
        let ends =
            healed(&undisturbed, &format!("tp=2 sp=true {layout}"), vec![crash(1, 0.5), join(2.5)]);
        assert_eq!(sizes(end(&ends, 0)), [4, 2, 2, 4, 4]);
        assert_eq!((&end(&ends, 0).led[..], &end(&ends, 2).led[..]), (&[1][..], &[2, 3, 4, 5][..]));
    }
    // Each slice has no replica, so its backup is with the rank that has the other.
    healed(&undisturbed, "tp=2 sp=true ranks=3", vec![crash(0, 1.5)]);
}

#[test]
fn stages_and_context_ranks_heal_too() {
    let split = "pp=2 cp=2 schedule=interleaved";
    let undisturbed = Undisturbed::of(&format!("{split} ranks=4"));
    for layout in ["ranks=8", "ranks=8 zero.stage=3"] {
        let ends =
            healed(&undisturbed, &format!("{split} {layout}"), vec![crash(6, 0.5), join(2.5)]);
        assert_eq!(sizes(end(&ends, 0)), [8, 4, 4, 8, 8]);
    }
    // Each stage has no replica, so its backup is with a stage of other variables.
    healed(&Undisturbed::of("pp=3 ranks=3"), "pp=3 ranks=4", vec![crash(1, 1.5)]);
}

#[test]
fn replicas_of_the_shards_take_the_place_of_backups_in_the_plan_too() {
    let ends =
        healed(&Undisturbed::of(""), "ranks=4 zero.stage=3 zero.shard_size=2", vec![crash(1, 1.5)]);
    assert_eq!(sizes(end(&ends, 0)), [4, 4, 2, 2, 2]);
    let host_bytes = |settings: &str| {
        let config = config(&format!("ranks=4 zero.stage=3 {settings}"), Path::new("unused"));
        let plan = |session| Setup::new(&session, &config).map(|it| it.plan().ranks[0].cpu);
        rankwise::run(&config, plan).unwrap()[0]
    };
    let values =
        std::fs::metadata(crate::support::data("tiny-llama/model.safetensors")).unwrap().len() / 4;
    // A quarter of the weights, both moments and the gradients, of four bytes each.
    let backups = host_bytes("") - host_bytes("elastic.min_ranks=none");
    assert!(backups.abs_diff(4 * values) < values / 10, "{backups} for {values}");
    assert_eq!(
        host_bytes("zero.shard_size=2"),
        host_bytes("zero.shard_size=2 elastic.min_ranks=none")
    );
}

#[test]
fn a_shard_that_is_lost_with_its_backup_comes_from_the_last_checkpoint_or_is_named() {
    let (both, output) = (|| vec![crash(1, 2.5), crash(2, 2.5)], tempfile::tempdir().unwrap());
    let ends =
        healed(&Undisturbed::of(""), "ranks=5 zero.stage=3 train.checkpoint_every=2", both());
    assert!(end(&ends, 0).steps.iter().map(|it| it.step).eq([1, 2, 3, 3, 4, 5]));
    let ends = simulate(config("ranks=5 zero.stage=3", output.path()), both(), slowly);
    for rank in [0, 3, 4] {
        let said =
            ["no rank has the values", "embed_tokens", "after step 3", "train.checkpoint_every"];
        assert_says(failure(&ends, rank), &said);
    }
}

#[test]
fn too_few_ranks_save_and_wait_for_more_up_to_a_time_out() {
    for (model, layout) in [("", "zero.stage=3 elastic.min_ranks=4"), ("ranks=4 tp=4", "")] {
        let (undisturbed, settings) = (Undisturbed::of(model), format!("{model} ranks=4 {layout}"));
        let ends = healed(&undisturbed, &settings, vec![crash(0, 1.5), join(30.0)]);
        assert_eq!(sizes(end(&ends, 1)), [4; STEPS]);

        let output = tempfile::tempdir().unwrap();
        let ends = simulate(config(&settings, output.path()), vec![crash(0, 1.5)], slowly);
        let said = ["elastic.min_ranks is", "cluster.join_timeout", "step 2 has a checkpoint"];
        (1..4).for_each(|rank| assert_says(failure(&ends, rank), &said));
        assert_eq!(ends.time.as_secs(), 42);
        simulate(
            config(&format!("{settings} train.resume=auto"), output.path()),
            Vec::new(),
            slowly,
        );
        assert!(undisturbed.is_in(output.path()));
    }
}

#[test]
fn ranks_that_are_asked_to_stop_leave_with_no_loss_and_all_of_them_save() {
    let (undisturbed, output) = (Undisturbed::of(""), tempfile::tempdir().unwrap());
    // Three neighbours take two shards and their backups with them, and would take the majority.
    let settings = config("ranks=4 zero.stage=3 elastic.min_ranks=1", output.path());
    let ends = simulate(settings, Vec::new(), |session, step| step == 2 && session.rank() < 3);
    assert!(undisturbed.is_in(output.path()) && sizes(end(&ends, 3)) == [4, 4, 1, 1, 1]);
    assert!((0..3).all(|rank| end(&ends, rank).has_left) && !end(&ends, 3).is_stopped);
    assert_eq!((ends.stats.total().elastic.leaves, ends.stats.total().elastic.losses), (3, 0));

    let output = tempfile::tempdir().unwrap();
    let ends =
        simulate(config("ranks=3 zero.stage=3", output.path()), Vec::new(), |_, step| step == 2);
    assert!((0..3).all(|rank| end(&ends, rank).is_stopped && !end(&ends, rank).has_left));
    let latest = Checkpoints::new(output.path().join("checkpoints")).latest().unwrap().unwrap();
    assert_eq!(checkpoint::progress(latest).unwrap()[0].step, 2);
}

#[test]
fn a_minority_and_a_rank_that_is_stuck_are_left_out() {
    let undisturbed = Undisturbed::of("");
    let cut = Fault::partition([0, 1]).at(seconds(1.5));
    let ends = healed(&undisturbed, "ranks=5", vec![cut]);
    (0..2).for_each(|rank| assert_says(failure(&ends, rank), &["could not regroup"]));

    let output = tempfile::tempdir().unwrap();
    let stuck = |session: &Session, step| {
        (session.rank(), step) == (0, 2) && session.sleep(seconds(500.0)).wait().is_err()
    };
    let ends = simulate(
        config("ranks=4 zero.stage=3 cluster.timeout=30s", output.path()),
        Vec::new(),
        stuck,
    );
    assert!(undisturbed.is_in(output.path()) && sizes(end(&ends, 1)) == [4, 4, 3, 3, 3]);
    assert_says(failure(&ends, 0), &["this rank was late"]);
}

#[test]
fn a_joiner_with_other_settings_or_another_folder_fails_alone() {
    let [output, elsewhere] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let right = config("ranks=2 zero.stage=3", output.path());
    let wrong = [
        config("ranks=2 zero.stage=3 optimizer.lr=1", output.path()),
        config("ranks=2 zero.stage=3", elsewhere.path()),
    ];
    let simulation = Simulation::from_config(&right).fault(join(0.5)).fault(join(2.5));
    let ends = in_time(move || {
        simulation.run_blocking(|session| {
            let config = session.rank().checked_sub(2).map_or(&right, |joiner| &wrong[joiner]);
            train(&session, config, &slowly).map_err(|error| error.to_string())
        })
    });
    let ends = ends.unwrap();
    assert!(Undisturbed::of("").is_in(output.path()) && sizes(end(&ends, 0)) == [2; STEPS]);
    assert_says(failure(&ends, 2), &["[optimizer] settings", "lr: 1.0"]);
    assert_says(failure(&ends, 3), &["all ranks must see one folder"]);
}

#[test]
fn a_rank_whose_disk_is_gone_leaves_and_if_all_are_such_they_save() {
    for broken in [0..1, 0..3] {
        let [output, disks] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let disk = |rank: usize| disks.path().join(rank.to_string());
        let configs = [0, 1, 2, 3].map(|rank| {
            std::fs::create_dir(disk(rank)).unwrap();
            let tier = format!("offload.optimizer=disk offload.dir={}", disk(rank).display());
            config(&format!("ranks=4 zero.stage=3 {tier}"), output.path())
        });
        let (gone, simulation) =
            (Vec::from_iter(broken.clone().map(disk)), Simulation::from_config(&configs[0]));
        // Open files outlive their folder, so it is missed only when the next loss needs new ones.
        let ends = in_time(move || {
            simulation.fault(crash(3, 1.5)).run_blocking(|session| {
                let after_step = |session: &Session, step| {
                    if let Some(folder) = gone.get(session.rank()).filter(|_| step == 1) {
                        std::fs::remove_dir_all(folder)
                            .and_then(|()| std::fs::write(folder, ""))
                            .unwrap();
                    }
                    slowly(session, step)
                };
                train(&session, &configs[session.rank()], &after_step).map_err(|it| it.to_string())
            })
        });
        let ends = ends.unwrap();
        broken
            .clone()
            .for_each(|rank| assert_says(failure(&ends, rank), &[disks.path().to_str().unwrap()]));
        if broken.len() == 3 {
            simulate(config("train.resume=auto", output.path()), Vec::new(), slowly);
            assert!(
                ends.faults.len() == 1
                    && output.path().join("checkpoints/checkpoint-000002").exists()
            );
        }
        assert!(Undisturbed::of("").is_in(output.path()));
    }
}

#[test]
fn a_leader_that_wakes_after_the_run_changes_nothing() {
    let settings = "ranks=3 zero.stage=3 train.checkpoint_every=1";
    let (undisturbed, output) = (Undisturbed::of(""), tempfile::tempdir().unwrap());
    let plain = simulate(config(settings, output.path()), Vec::new(), |_, _| false);
    let calls: u64 = plain.stats.ranks[&0].rows().map(|row| row.2.calls).sum();
    // These lie in its last checkpoint and its export.
    for call in (calls as usize - 45..calls as usize).step_by(5) {
        let (output, pause) = (tempfile::tempdir().unwrap(), Fault::pause(0).at_call(call));
        simulate(config(settings, output.path()), vec![pause.lasting(seconds(60.0))], |_, _| false);
        let latest = Checkpoints::new(output.path().join("checkpoints")).latest().unwrap().unwrap();
        assert!(
            undisturbed.is_in(output.path()) && checkpoint::progress(latest).unwrap()[0].step == 5
        );
    }
}

#[test]
fn an_error_that_any_rank_would_meet_ends_the_run_at_once() {
    let output = tempfile::tempdir().unwrap();
    std::fs::write(output.path().join("model.safetensors"), "precious").unwrap();
    let ends = simulate(config("ranks=3", output.path()), Vec::new(), slowly);
    (0..3).for_each(|rank| assert_says(failure(&ends, rank), &["it has a model.safetensors"]));
    assert!(ends.time < seconds(2.0));

    let output = tempfile::tempdir().unwrap();
    let ends = simulate(config("ranks=3 optimizer.lr=1e30", output.path()), Vec::new(), slowly);
    (0..3).for_each(|rank| assert_says(failure(&ends, rank), &["diverged"]));
}

#[test]
fn settings_that_cannot_heal_are_refused_by_name() {
    for (settings, said) in [
        ("elastic.max_ranks=4", "it needs elastic.min_ranks"),
        ("elastic.min_ranks=3 elastic.max_ranks=3 tensor_parallel.tp_size=2", "at least 4"),
        ("elastic.min_ranks=2 sync.builder=ps", "[sync]"),
        ("elastic.min_ranks=2 cluster.backend=mpi", "MPI"),
    ] {
        assert_says(train_with(settings).unwrap_err(), &["elastic.m", said]);
    }
}
