use super::*;

/// `variables` is `NAME=VALUE` pairs, apart by spaces.
fn detect_with(variables: &str, cluster: &ClusterConfig) -> Result<Option<(Launcher, Launch)>> {
    let pairs = || variables.split_whitespace().filter_map(|pair| pair.split_once('='));
    detect(
        &Variables(&|name| pairs().rfind(|(key, _)| *key == name).map(|(_, v)| v.to_owned())),
        cluster,
    )
}

fn found(variables: &str) -> (Launcher, Launch) {
    detect_with(variables, &ClusterConfig::default()).unwrap().unwrap()
}

fn summary(launch: &Launch) -> (usize, usize, &str, Option<u16>) {
    let address = launch.address.as_ref().unwrap();
    (launch.rank, launch.world_size, &address.host, address.port)
}

const SBATCH: &str = "SLURM_JOB_ID=77 SLURM_NTASKS=8 SLURM_PROCID=0 SLURM_JOB_NODELIST=gpu[03-04]";
const SRUN: &str = "SLURM_JOB_ID=77 SLURM_STEP_ID=2 SLURM_STEP_NUM_TASKS=8 SLURM_PROCID=5 \
                    SLURM_STEP_NUM_NODES=2 SLURM_STEP_NODELIST=gpu[03-04,09],cpu1 PMI_RANK=5 PMI_SIZE=8";
const TORCHRUN: &str = "TORCHELASTIC_RUN_ID=x RANK=1 WORLD_SIZE=4 LOCAL_WORLD_SIZE=2 \
                        MASTER_ADDR=gpu03 MASTER_PORT=29500";

#[test]
fn a_slurm_step_is_a_launcher_and_a_batch_script_is_not() {
    assert_eq!(detect_with(SBATCH, &ClusterConfig::default()), Ok(None));
    let (launcher, launch) = found(SRUN);
    let (rank, size, host, port) = summary(&launch);
    assert_eq!(
        (launcher, rank, size, host, &launch.one_host),
        (Launcher::Slurm, 5, 8, "gpu03", &None)
    );
    assert_ne!(summary(&found(&format!("{SRUN} SLURM_STEP_ID=3")).1).3, port);
    assert_eq!(summary(&found(&format!("{SRUN} MASTER_PORT=1234")).1).3, Some(1234));
    assert!(found(&format!("{SRUN} SLURM_STEP_NUM_NODES=1")).1.one_host.is_some());
    for (list, first) in
        [("a", "a"), ("a-1,b[2-3]", "a-1"), ("r[2-3]-n[07,09].lab,z", "r2-n07.lab")]
    {
        assert_eq!(summary(&found(&format!("{SRUN} SLURM_STEP_NODELIST={list}")).1).2, first);
    }
}

#[test]
fn the_shell_of_srun_is_no_launcher_and_the_steps_that_it_starts_are() {
    let inherited = format!("{SRUN} SLURM_PTY_PORT=4711");
    let shell = format!("{inherited} SLURM_PROCID=0");
    assert_eq!(detect_with(&shell, &ClusterConfig::default()), Ok(None));
    assert_eq!(found(&inherited).1.rank, 5);
    assert_eq!(found(&format!("{shell} SLURM_TASK_PID={}", std::process::id())).1.world_size, 8);
}

#[test]
fn a_sparse_cluster_is_refused() {
    let sparse =
        r#"TF_CONFIG={"sparseCluster":{"worker":{"1":"b:1"}},"task":{"type":"worker","index":1}}"#;
    let error = detect_with(sparse, &ClusterConfig::default()).unwrap_err();
    assert!(error.to_string().contains("sparseCluster"), "{error}");
}

#[test]
fn the_innermost_launcher_wins_unless_the_settings_choose() {
    let nested = format!("{SRUN} {TORCHRUN}");
    let (launcher, launch) = found(&nested);
    assert_eq!((launcher, summary(&launch)), (Launcher::Torchrun, (1, 4, "gpu03", Some(29501))));
    let inner = format!("{nested} RANKWISE_RANK=0 RANKWISE_WORLD_SIZE=2 RANKWISE_JOB=j");
    assert_eq!(found(&inner).0, Launcher::Rankwise);
    let mpirun =
        format!("{SRUN} RANK=0 WORLD_SIZE=2 OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=3");
    assert_eq!(found(&mpirun).1.rank, 2);

    let choose =
        |launcher| detect_with(&nested, &ClusterConfig { launcher, ..ClusterConfig::default() });
    assert_eq!(choose(Launcher::None), Ok(None));
    assert_eq!(choose(Launcher::Slurm).unwrap().unwrap().1.rank, 5);
    assert!(
        choose(Launcher::Mpich).unwrap_err().to_string().contains("MPI_LOCALNRANKS is not set")
    );
}

#[test]
fn tf_config_counts_the_chief_first_and_no_evaluator() {
    let cluster =
        r#"{"ps":["p:3"],"worker":["w0:2","w1:2"],"evaluator":["e:4"],"chief":["[::1]:1"]}"#;
    let with = |task: &str| format!(r#"TF_CONFIG={{"cluster":{cluster},"task":{task}}}"#);
    assert_eq!(summary(&found(&with(r#"{"type":"worker","index":1}"#)).1), (2, 4, "::1", Some(1)));
    assert_eq!(found(&with(r#"{"type":"ps","index":0}"#)).1.rank, 3);
    assert_eq!(found("TF_CONFIG={}").1.world_size, 1);
    for (task, said) in
        [(r#"{"type":"evaluator","index":0}"#, "evaluator 0 is no rank"), ("[", "column")]
    {
        let error = detect_with(&with(task), &ClusterConfig::default()).unwrap_err();
        assert!(error.to_string().contains(said), "{error}");
    }
}

#[test]
fn an_indexed_job_takes_its_size_from_a_variable_or_the_settings() {
    let (_, launch) = found("JOB_COMPLETION_INDEX=2 WORLD_SIZE=3 MASTER_ADDR=job-0.ranks");
    assert_eq!(summary(&launch), (2, 3, "job-0.ranks", None));
    let sized = |world_size| {
        detect_with("JOB_COMPLETION_INDEX=2", &ClusterConfig { world_size, ..Default::default() })
    };
    assert_eq!(sized(4).unwrap().unwrap().1.world_size, 4);
    assert!(sized(2).unwrap_err().to_string().contains("JOB_COMPLETION_INDEX"));
}
