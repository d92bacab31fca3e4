//! The real trainer in the simulator, with faults at random moments.

use std::collections::HashMap;
use std::time::Duration;

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rankwise::sim::{Fault, FaultKind};

use super::trainer::{STEPS, Undisturbed, config, simulate};

/// The split of the model, the rest of the layout, and its ranks.
const LAYOUTS: [(&str, &str, usize); 12] = [
    ("", "", 4),
    ("", "zero.stage=3", 4),
    ("", "train.checkpoint_every=2 train.async_save=true", 5),
    ("", "zero.stage=3 train.checkpoint_every=1", 5),
    ("", "zero.stage=1 elastic.min_ranks=3", 3),
    ("", "zero.stage=2 elastic.max_ranks=3 offload.optimizer=cpu cluster.device=cuda", 5),
    ("", "zero.stage=3 zero.shard_size=2", 5),
    ("data.eval_fraction=0.05 train.eval_every=2", "zero.stage=3 train.checkpoint_every=2", 4),
    ("ranks=2 tp=2", "", 5),
    ("ranks=2 tp=2", "zero.stage=3 train.checkpoint_every=2", 4),
    ("ranks=2 pp=2", "zero.stage=1 train.checkpoint_every=2", 5),
    ("ranks=2 cp=2", "", 5),
];

/// Losses at any of a rank's `calls`, half of the later ones soon after the one before, and newcomers.
fn faults(random: &mut ChaCha8Rng, ranks: usize, calls: usize) -> Vec<Fault> {
    let (mut faults, mut call) = (Vec::new(), random.random_range(0..calls));
    let delay = |random: &mut ChaCha8Rng| Duration::from_micros(1 << random.random_range(0..12));
    for _ in 0..random.random_range(1..=3) {
        let rank = if random.random_bool(0.3) { 0 } else { random.random_range(0..ranks) };
        let lasting = Duration::from_millis(random.random_range(0..25_000));
        let fault = match random.random_range(0..8) {
            0..3 => Fault::crash(rank),
            3 | 4 => Fault::restart(rank).lasting(delay(random)),
            5 => Fault::pause(rank),
            6 => Fault::pause(rank).lasting(lasting),
            _ => Fault::partition([rank]).lasting(lasting),
        };
        let fault = fault.at_call(call);
        faults.push(if random.random() { fault } else { fault.at(delay(random)) });
        call = if random.random() {
            call + random.random_range(1..80)
        } else {
            random.random_range(0..calls)
        };
    }
    faults.extend(
        (0..random.random_range(0..3))
            .map(|_| Fault::join().at_call(random.random_range(0..calls))),
    );
    if faults.iter().any(|it| it.kind == FaultKind::Join) && random.random_bool(0.3) {
        faults.push(Fault::crash(ranks).at_call(random.random_range(0..100)));
    }
    faults
}

/// Returns how many of the runs have finished. The others must have had a reason.
fn sweep(seeds: std::ops::Range<u64>) -> usize {
    let (mut known, mut finished) = (HashMap::new(), 0);
    for seed in seeds {
        let (model, layout, ranks) = LAYOUTS[seed as usize % LAYOUTS.len()];
        let settings = format!("{model} {layout} ranks={ranks} sim.seed={seed}");
        let (undisturbed, calls) = known.entry((model, layout)).or_insert_with(|| {
            let output = tempfile::tempdir().unwrap();
            let ends = simulate(
                config(&format!("{settings} sim.seed=0"), output.path()),
                Vec::new(),
                |_, _| false,
            );
            (
                Undisturbed::of(model),
                ends.stats.ranks[&0].rows().map(|it| it.2.calls as usize).sum(),
            )
        });
        let (mut random, output) = (ChaCha8Rng::seed_from_u64(seed), tempfile::tempdir().unwrap());
        let faults = faults(&mut random, ranks, *calls);
        let leaver = random
            .random_bool(0.2)
            .then(|| (random.random_range(0..ranks), random.random_range(1..STEPS)));
        let leaves =
            move |session: &rankwise::Session, step| leaver == Some((session.rank(), step));
        let ends = simulate(config(&settings, output.path()), faults, leaves);

        let errors = Vec::from_iter(
            ends.results().filter_map(|(rank, end)| Some((rank, end.as_ref().err()?))),
        );
        let story = format!(
            "seed {seed}, {settings}, {leaver:?}\n{:#?}\n{errors:#?}",
            Vec::from_iter(ends.faults.iter().map(|it| it.to_string()))
        );
        let good = Vec::from_iter(ends.results().filter_map(|(_, end)| end.as_ref().ok()));
        assert!(good.iter().flat_map(|it| &it.steps).all(|it| undisturbed.has(it)), "{story}");
        if good.iter().any(|it| !it.is_stopped) {
            assert!(undisturbed.is_in(output.path()), "{story}");
            finished += 1;
            continue;
        }
        // One loss never ends a run, unless it leaves too few ranks, or one of two.
        let losses = ends
            .faults
            .iter()
            .filter(|it| ![FaultKind::Join, FaultKind::Heal].contains(&it.fault.kind));
        let is_short = errors.iter().any(|it| it.1.contains("elastic.min_ranks is"));
        let may_end = losses.count() + usize::from(leaver.is_some() && ranks == 3) > 1 || is_short;
        assert!(may_end && errors.iter().all(|it| it.1.contains("could not regroup")), "{story}");
        // Replicas of everything need only a majority.
        let is_replicated = model.is_empty() && !layout.contains("zero");
        assert!(
            !(is_replicated && errors.iter().any(|it| it.1.contains("no rank has"))),
            "{story}"
        );
    }
    finished
}

#[test]
fn faults_at_random_moments_change_no_bit() {
    let finished = sweep(0..30);
    assert!(finished >= 20, "{finished}");
}

#[test]
#[ignore = "it takes minutes; scripts/check_release.sh runs it"]
fn thousands_of_runs_keep_the_same_promises() {
    let number = |name, default| std::env::var(name).map_or(default, |it| it.parse().unwrap());
    let (first, count) = (number("FIRST_SEED", 1000), number("SEEDS", 2600));
    let finished: usize = std::thread::scope(|scope| {
        let halves = [first..first + count / 2, first + count / 2..first + count];
        halves.map(|seeds| scope.spawn(|| sweep(seeds))).map(|it| it.join().unwrap()).iter().sum()
    });
    println!("{finished} of {count} runs finished, and the others had lost too much");
    assert!(finished as u64 >= count * 2 / 3);
}
