//! What a step asks of its GPU, as the stand-ins count it.

use candle_core::Tensor;
use rankwise::nn::Form;
use rankwise::offload::Tier;
use rankwise::train::Trainer;
use rankwise::{Config, Session};

use crate::support::processes::{Process, role, this_test};
use crate::support::stand_ins::{StandIns, counters, hold_streams};
use crate::support::training::reference_settings;
use crate::support::{assert_says, with_config};
use crate::tensor::spelled;

const DEEP: &str = "model.path=none model.hidden_size=128 model.intermediate_size=256 model.num_hidden_layers=16 \
                    model.num_attention_heads=2 train.global_batch=4 train.seq_len=4 train.steps=2";

/// Runs `body` for each case, in a process of its own that has the stand-ins.
fn for_each(cases: &[&str], body: impl FnOnce(&str)) {
    match role() {
        Some(case) => body(&case),
        None => cases
            .iter()
            .for_each(|it| Process::start(StandIns::new().give_to(&mut this_test(it))).passes()),
    }
}

fn on_nccl(layout: &str) -> Config {
    let settings = spelled(&format!("cluster.backend=nccl cluster.timeout=30 {layout}"));
    reference_settings(&Vec::from_iter(settings.split_whitespace())).unwrap()
}

/// Streams run only while a host waits in the driver, so a host that waited in any other way would hang.
#[test]
fn a_steady_step_moves_only_tokens_and_figures_and_waits_twice() {
    let layouts = [
        "ranks=1",
        "ranks=2 train.micro_batch=3",
        "ranks=3 zero.stage=1 train.precision=bf16",
        "ranks=4 zero.stage=2 zero.shard_size=2 collective.reproducible=true",
        "ranks=4 tp=2 sp=true level=2 zero.stage=3 train.precision=bf16",
    ];
    for_each(&layouts, |layout| {
        let (mut config, output) = (on_nccl(layout), tempfile::tempdir().unwrap());
        config.train.output = Some(output.path().join("model"));
        let meeting = std::sync::Barrier::new(config.cluster.world_size);
        with_config(config.clone(), move |session| {
            let mut trainer = Trainer::new(&session, &config).unwrap();
            (0..2).for_each(|_| assert!(trainer.step().unwrap().is_some()));
            meeting.wait();
            hold_streams(true);
            let (before, step) = (counters(session.rank()), trainer.step().unwrap().unwrap());
            let after = counters(session.rank());
            meeting.wait();
            hold_streams(false);
            assert!(after.waits - before.waits <= 2, "{before:?} {after:?}");
            // A loss for each micro-batch, and the norm.
            assert!(
                (16..=24).contains(&(after.downloaded - before.downloaded)),
                "{before:?} {after:?}"
            );
            // The ids, the targets, and lists of them for the embedding's gradient and for each attention.
            let uploaded = after.uploaded - before.uploaded;
            assert!(uploaded < 64 * step.tokens, "{uploaded} bytes for {} tokens", step.tokens);
        });
    });
}

/// Rank 0's peak of state on its device, and of all its tensors.
fn peaks(layout: &str) -> [u64; 2] {
    let config = on_nccl(&format!("{DEEP} {layout}"));
    with_config(config.clone(), move |session| {
        let mut trainer = Trainer::new(&session, &config).unwrap();
        while trainer.step().unwrap().is_some() {}
        let state = session.stats().wait().unwrap().total().offload.peak_bytes[&Tier::Device];
        [state, trainer.gpu_memory().unwrap().allocated - WORKSPACE]
    })[0]
}

/// What cuBLAS is given, whatever the model.
const WORKSPACE: u64 = 32 << 20;

#[test]
fn stage_3_on_four_ranks_holds_under_two_fifths_of_the_state() {
    for_each(&["f32"], |_| {
        let [whole, sharded] = [0, 3].map(|stage| peaks(&format!("ranks=4 zero.stage={stage}")));
        assert!(
            sharded.iter().zip(whole).all(|(&sharded, whole)| sharded * 5 < whole * 2),
            "{sharded:?} of {whole:?}"
        );
    });
}

#[test]
fn a_model_with_four_times_the_budget_trains_within_it() {
    // Of 16 layers with 4 × 128² + 3 × 128 × 256 weights each, at 16 bytes a weight.
    const BUDGET: u64 = 16 * 163_840 * 16 / 4;
    const ACTIVATIONS: u64 = 3 << 20;
    let tiers = ["offload.params=cpu offload.grads=cpu offload.optimizer=cpu"];
    for_each(&tiers, |tiers| {
        let [state, all] =
            peaks(&format!("ranks=1 zero.stage=3 {tiers} offload.device_budget={BUDGET}"));
        assert!(state <= BUDGET && all <= state + ACTIVATIONS, "{state} and {all} of {BUDGET}");
        let taken = counters(0).peak_bytes as u64 - WORKSPACE;
        assert!(taken <= BUDGET + 2 * ACTIVATIONS, "the driver gave {taken} for {BUDGET}");
    });
}

#[test]
fn small_parameters_share_their_calls() {
    for_each(&["zero.stage=1", "zero.stage=3"], |layout| {
        let config = on_nccl(&format!(
            "{DEEP} model.hidden_size=32 model.intermediate_size=32 ranks=2 {layout}"
        ));
        with_config(config.clone(), move |session| {
            let mut trainer = Trainer::new(&session, &config).unwrap();
            trainer.step().unwrap();
            let before = counters(session.rank()).nccl_kernels;
            trainer.step().unwrap();
            // With a call of its own, each would be reduced and gathered.
            let (calls, variables) = (
                counters(session.rank()).nccl_kernels - before,
                trainer.parameters().iter().count(),
            );
            assert!(calls < variables, "{calls} calls for {variables} variables");
        });
    });
}

/// Looks up a row of the table so many times and then one of a matrix that the loss ignores, and gives the step's norm.
fn step_of_your_own(session: &Session, config: &Config, uses: usize) -> Result<f64, String> {
    let trainer = Trainer::new(session, config).unwrap();
    let model = trainer.parameters();
    let (table, unused) = (model.iter().next().unwrap(), model.iter().last().unwrap());
    let before = unused.values().unwrap().to_vec();
    let step = || -> rankwise::nn::Result<_> {
        let pass = model.pass(Form::Fused)?;
        let rows =
            (0..uses).map(|_| pass.embed(&table, &[5], None)).collect::<Result<Vec<_>, _>>()?;
        pass.embed(&model.get("model.layers.0.self_attn.q_proj.weight")?, &[0], None)?;
        if !rows.is_empty() {
            pass.backward(&Tensor::cat(&rows, 0)?.sum_all()?)?;
        }
        Ok(model.store().step(0.1)?.grad_norm)
    };
    let norm = step().map_err(|error| error.to_string())?;
    assert!(unused.values().unwrap().to_vec() == before);
    Ok(norm)
}

#[test]
fn ranks_that_use_a_parameter_differently_get_its_mean_or_a_named_error() {
    for_each(&["zero.stage=2", "zero.stage=3"], |layout| {
        let config = on_nccl(&format!("ranks=2 {layout}"));
        let is_gathered = config.zero.stage == 3;
        let uses = if is_gathered { [1, 3] } else { [0, 4] };
        for outcome in
            with_config(config.clone(), move |it| step_of_your_own(&it, &config, uses[it.rank()]))
        {
            match is_gathered {
                true => assert_says(outcome.unwrap_err(), &["differ in the name"]),
                // The mean gradient is 2 in each of the row's 48 places.
                false => assert!((outcome.unwrap() - 2.0 * 48_f64.sqrt()).abs() < 1e-5),
            }
        }
    });
}
