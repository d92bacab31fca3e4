//! The `rankwise` program.

use std::process::Command;

use rustix::process::Signal;
use serde_json::Value;

use crate::support::processes::{Ended, Process, free_port};
use crate::support::training::{assert_close, expected, json_figures, tiny_llama};
use crate::support::{assert_says, eventually};

pub(crate) const RANKWISE: &str = env!("CARGO_BIN_EXE_rankwise");

pub(crate) fn rankwise(arguments: &[&str]) -> Command {
    let mut command = Command::new(RANKWISE);
    command.args(arguments).current_dir(tiny_llama());
    command
}

pub(crate) fn run(arguments: &[&str]) -> Ended {
    Process::start(&mut rankwise(arguments)).end()
}

pub(crate) fn json_lines(ended: &Ended) -> Vec<Value> {
    assert!(ended.status.success(), "{}", ended.stderr);
    ended.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn training_gives_the_same_bits_over_threads_shared_memory_and_tcp() {
    let threads =
        json_lines(&run(&["train", "train.toml", "--json", "--set", "cluster.world_size=3"]));
    let processes =
        json_lines(&run(&["run", "-n", "3", "--", RANKWISE, "train", "train.toml", "--json"]));
    assert_close(&json_figures(&threads[..8]), &expected("expected.json", "clipped"), 2e-5);
    assert_eq!(json_figures(&threads[..8]), json_figures(&processes[..8]));
    let tcp = ["--set=cluster.backend=tcp", "--set=cluster.shared_memory=false"];
    let tcp = json_lines(&run(&[
        &["run", "-n", "3", "--", RANKWISE, "train", "train.toml", "--json"][..],
        &tcp,
    ]
    .concat()));
    assert_eq!(json_figures(&threads[..8]), json_figures(&tcp[..8]));
    assert_eq!((processes.len(), &processes[8]["summary"]["world_size"]), (9, &3.into()));
    assert!(processes[7]["step"] == 8 && processes[7]["tokens_per_s"].as_f64().unwrap() > 0.0);
}

#[test]
fn init_writes_settings_that_train_with_any_of_their_suggestions() {
    let folder = tempfile::tempdir().unwrap();
    let config = folder.path().join("new/{lr} \"job\".toml");
    let (name, sample) = (config.to_str().unwrap(), config.with_file_name("sample.txt"));
    assert_says(&run(&["init", name]).stdout, &["sample.txt", &format!("rankwise train '{name}'")]);
    let train = || json_lines(&run(&["train", name, "--json", "--set=train.steps=2"]));
    assert_eq!(train().len(), 3);

    let text = std::fs::read_to_string(&config).unwrap();
    let suggestions =
        text.lines().filter(|line| line.contains(" = ") && !line.contains("overwrite"));
    let all =
        suggestions.fold(text.clone(), |text, it| text.replace(it, it.trim_start_matches("# ")));
    std::fs::write(&config, all.replace("\"trained\"", "\"other\"")).unwrap();
    assert_eq!(train().len(), 3);

    assert_says(&run(&["init", name]).stderr, &["exists", "--overwrite"]);
    std::fs::write(&sample, "mine").unwrap();
    assert_says(&run(&["init", sample.to_str().unwrap(), "--overwrite"]).stderr, &[".toml"]);
    assert!(run(&["init", name, "--overwrite"]).status.success());
    assert_eq!(std::fs::read_to_string(&sample).unwrap(), "mine");
    assert!(run(&["init", name, "--overwrite", "--model=.", "--data=data.jsonl"]).status.success());
    assert!(
        run(&["train", name, "--dry-run", "--set=train.output=none", "--set=train.seq_len=16"])
            .status
            .success()
    );
}

#[test]
fn a_setting_that_the_ranks_cannot_use_gets_a_warning() {
    for (settings, said) in [
        ("cluster.address=127.0.0.1:1", "cluster.address has no effect"),
        ("cluster.advertise=127.0.0.1 elastic.min_ranks=1", "cluster.advertise has no effect"),
        ("train.global_batch=1", "some of the 2 data-parallel ranks with no rows"),
        ("train.global_batch=1 zero.stage=3 zero.shard_size=2", "the 2 data-parallel ranks"),
    ] {
        let flags = settings.split(' ').chain(["cluster.world_size=2", "train.steps=1"]);
        let flags = Vec::from_iter(flags.flat_map(|it| ["--set", it]));
        let ended = run(&[&["train", "train.toml", "--json"], &flags[..]].concat());
        assert_eq!(json_lines(&ended).len(), 2);
        assert_says(ended.stderr, &[said]);
    }
}

#[test]
fn the_quickstart_learns_and_its_export_trains_on() {
    let output = tempfile::tempdir().unwrap();
    let quickstart = concat!(env!("CARGO_MANIFEST_DIR"), "/config/quickstart.toml");
    let saved = format!("train.output={}", output.path().display());
    let first = run(&["train", quickstart, "--set", "train.steps=12", "--set", &saved]);
    assert_says(
        &first.stdout,
        &["step 12/12", "tokens/s", "saved in", "gradients", "p99", "backward"],
    );

    let model = format!("model.path={}", output.path().display());
    let text = concat!("data.path=", env!("CARGO_MANIFEST_DIR"), "/README.md");
    let second =
        json_lines(&run(&["train", "train.toml", "--json", "--set", &model, "--set", text]));
    assert!(second[0]["loss"].as_f64().unwrap() < 0.9 * 256_f64.ln());
}

#[test]
fn a_trace_of_several_processes_has_them_all_on_one_timeline() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("trace.json");
    let train = [RANKWISE, "train", "train.toml", "--json", "--trace", file.to_str().unwrap()];
    let lines = json_lines(&run(&[&["run", "-n", "2", "--"][..], &train].concat()));
    assert_eq!(lines[8]["summary"]["stats"]["ranks"]["1"]["compute"]["forward"]["spans"], 8);

    let trace: Value = std::fs::read_to_string(file).unwrap().parse().unwrap();
    let losses = |rank: usize| {
        let events = trace["traceEvents"].as_array().unwrap().iter();
        let losses = events.filter(|event| event["pid"] == rank && event["args"]["name"] == "loss");
        Vec::from_iter(losses.map(|event| ["ts", "dur"].map(|key| event[key].as_f64().unwrap())))
    };
    assert_eq!((losses(0).len(), losses(1).len()), (8, 8));
    // No rank can end a collective before the other has begun it.
    for ([start, length], [other_start, other_length]) in losses(0).into_iter().zip(losses(1)) {
        assert!(start < other_start + other_length && other_start < start + length);
    }
    let refused = run(&["train", "train.toml", "--trace", "no/such/folder.json"]);
    assert!(refused.stdout.is_empty());
    assert_says(refused.stderr, &["could not write the trace to no/such/folder.json"]);
}

#[test]
fn bench_checks_every_collective_and_reports_its_bandwidth() {
    for (op, dtype, factor) in [
        ("all-reduce", "bf16", 4.0 / 3.0),
        ("reduce", "i8", 1.0),
        ("broadcast", "bool", 1.0),
        ("all-gather", "f32", 2.0 / 3.0),
        ("reduce-scatter", "f16", 2.0 / 3.0),
        ("all-to-all", "u64", 2.0 / 3.0),
        ("gather", "f64", 2.0 / 3.0),
        ("scatter", "u8", 2.0 / 3.0),
        ("send-receive", "i32", 1.0),
    ] {
        let caller = if factor == 1.0 { "thread" } else { "arbiter" };
        let flags = ["--op", op, "--dtype", dtype, "--caller", caller, "--bytes", "96KiB"];
        let rows =
            json_lines(&run(
                &[&["bench", "--json", "--set", "cluster.world_size=3"], &flags[..]].concat()
            ));
        let number = |key| rows[0][key].as_f64().unwrap();
        assert_eq!((rows.len(), number("bytes"), number("wrong")), (1, 98_304.0, 0.0), "{op}");
        let expected = factor * 98_304.0 / number("median_us") / 1e3;
        assert!((number("busbw_gb_s") / expected - 1.0).abs() < 1e-9, "{op}");
    }
    assert_says(run(&["bench", "--op", "barrier"]).stdout, &["median"]);
}

#[test]
fn bad_input_exits_with_an_error_and_no_panic() {
    for (arguments, said) in [
        (&["train", "train.toml", "--set", "train.step=3"][..], "train.steps"),
        (&["train", "absent.toml"], "absent.toml"),
        (&["bench", "--bytes", "900TiB"], "do not fit"),
        (&["bench", "--dtype", "f8"], "bf16"),
        (&["run", "-n", "2", "--", "./absent"], "could not start ./absent"),
    ] {
        let ended = run(arguments);
        assert!(matches!(ended.status.code(), Some(1 | 2)) && ended.stdout.is_empty());
        assert_says(ended.stderr, &[said]);
    }
}

fn shell_job(ranks: &str, script: &str) -> Command {
    rankwise(&["run", "-n", ranks, "--", "sh", "-c", script])
}

#[test]
fn run_ends_the_others_and_exits_with_the_first_failure() {
    for (failure, status) in [("exit 7", 7), ("kill -9 $$", 137)] {
        let script = format!("if [ $RANKWISE_RANK = 1 ]; then {failure}; fi; sleep 1000");
        let ended = Process::start(&mut shell_job("3", &script)).end();
        assert_eq!(ended.status.code(), Some(status));
        assert_says(ended.stderr, &["rank 1 ended"]);
    }
}

#[test]
fn run_passes_signals_on_and_its_ranks_die_with_it() {
    for signal in [Signal::USR1, Signal::KILL] {
        let folder = tempfile::tempdir().unwrap();
        let script = "trap 'echo got it; exit' USR1; touch $$; while :; do sleep 0.05; done";
        let launcher = Process::start(shell_job("2", script).current_dir(&folder));
        let pids =
            || Vec::from_iter(folder.path().read_dir().unwrap().map(|e| e.unwrap().file_name()));
        eventually("both ranks are ready", || pids().len() == 2);
        launcher.signal(signal);
        let heard = launcher.end().stdout.matches("got it").count();
        assert_eq!(heard, if signal == Signal::USR1 { 2 } else { 0 });
        for pid in pids() {
            let state = || std::fs::read_to_string(format!("/proc/{}/stat", pid.display()));
            eventually("the rank ends", || state().map_or(true, |state| state.contains(") Z ")));
        }
    }
}

#[test]
fn run_binds_ranks_only_when_each_core_gets_as_many() {
    let distinct_masks = |ranks: usize| {
        let script = "grep Cpus_allowed_list /proc/self/status";
        let ended = Process::start(&mut shell_job(&ranks.to_string(), script)).end();
        std::collections::BTreeSet::from_iter(ended.stdout.lines()).len()
    };
    let (cores, cpus) =
        (rankwise_engine::host::cores(), rankwise_engine::host::allowed_cpus().len());
    assert_eq!(distinct_masks(cores), if cores == cpus { cores } else { 1 });
    assert_eq!(distinct_masks(2 * cpus), distinct_masks(cores));
    assert_eq!(distinct_masks(cpus + 1), 1);
}

#[test]
fn ranks_with_different_settings_do_not_train() {
    let script = format!("{RANKWISE} train train.toml --set optimizer.lr=0.$RANKWISE_RANK");
    let ended = Process::start(&mut shell_job("2", &script)).end();
    assert_says(ended.stderr, &["differ in the [optimizer] settings"]);
}

#[test]
fn run_starts_a_failed_job_again_up_to_a_limit() {
    for (limit, status) in [("2", 0), ("1", 5)] {
        let script = "echo start; [ $RANKWISE_RANK = 0 ] || [ $RANKWISE_RESTARTS = 2 ] || exit 5";
        let ended = run(&["run", "-n", "2", "--max-restarts", limit, "--", "sh", "-c", script]);
        let starts = 2 + 2 * limit.parse::<usize>().unwrap();
        assert_eq!((ended.status.code(), ended.stdout.lines().count()), (Some(status), starts));
    }
}

#[test]
fn two_launchers_make_one_job_whose_links_the_doctor_checks() {
    let address = format!("127.0.0.1:{}", free_port());
    let node = |node| {
        let launch =
            ["run", "-n", "2", "--nodes", "2", "--node-rank", node, "--address", &address, "--"];
        let doctor = [
            RANKWISE,
            "doctor",
            "--json",
            "--set=cluster.backend=tcp",
            "--set=cluster.shared_memory=false",
        ];
        Process::start(&mut rankwise(&[&launch[..], &doctor].concat()))
    };
    let [second, first] = ["1", "0"].map(node).map(|node| json_lines(&node.end()));
    assert_eq!((first.len(), second.len()), (4, 0));
    assert_says(&first[3], &["links of rank 3", "3 by TCP", "\"ok\""]);
    assert_says(run(&["run", "-n", "1", "--nodes", "2", "--", "true"]).stderr, &["--node-rank"]);
}

#[test]
fn the_doctor_tests_each_back_end_that_there_is() {
    // Many containers set these for a job of one rank.
    for variables in [&[][..], &[("RANK", "0"), ("WORLD_SIZE", "1")]] {
        let ended = Process::start(rankwise(&["doctor"]).envs(variables.iter().copied())).end();
        assert!(ended.status.success(), "{}", ended.stdout);
        assert_says(ended.stdout, &["1 by threads", "1 by shared memory", "1 by TCP", "nccl"]);
    }
}

#[test]
fn a_slurm_step_and_tf_config_start_real_jobs() {
    let port = free_port().to_string();
    let slurm = |rank: usize| {
        let step = [("SLURM_JOB_ID", "7"), ("SLURM_STEP_ID", "0"), ("SLURM_STEP_NUM_TASKS", "2")];
        let mut command = rankwise(&["doctor"]);
        command.envs(step).env("SLURM_STEP_NODELIST", "127.0.0.[1-2]").env("MASTER_PORT", &port);
        Process::start(command.env("SLURM_PROCID", rank.to_string()))
    };
    let tensorflow = |index: usize| {
        let workers = [format!("localhost:{port}"), "localhost:1".to_owned()];
        let config = serde_json::json!({"cluster": {"worker": workers}, "task": {"type": "worker", "index": index}});
        Process::start(rankwise(&["doctor"]).env("TF_CONFIG", config.to_string()))
    };
    for (name, start) in
        [("from slurm", &slurm as &dyn Fn(usize) -> Process), ("from tf-config", &tensorflow)]
    {
        let [first, second] = [0, 1].map(start).map(Process::end);
        assert_says(first.stderr + &first.stdout, &[name, "links of rank 1"]);
        assert!(first.status.success() && second.status.success());
    }
}

#[test]
fn run_can_keep_the_survivors_and_restart_one_rank() {
    for (limit, status, lines) in [("0", 5, "0 0\n"), ("1", 0, "1 1\n0 0\n")] {
        let script = "case $RANKWISE_RANK$RANKWISE_RESTARTS in 10) exit 5;; 00) sleep 2;; esac; echo $RANKWISE_RANK $RANKWISE_RESTARTS";
        let ended = run(&[
            "run",
            "-n",
            "2",
            "--keep-going",
            "--max-restarts",
            limit,
            "--",
            "sh",
            "-c",
            script,
        ]);
        assert_eq!((ended.status.code(), ended.stdout.as_str()), (Some(status), lines));
    }
}
