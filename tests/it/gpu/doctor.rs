//! `rankwise doctor` on the stand-ins, and on NVIDIA's own libraries.

use serde_json::Value;

use super::on_gpus;
use crate::cli::{json_lines, rankwise, run};
use crate::support::assert_says;
use crate::support::processes::Ended;

/// Checks the kernels, after `old` has become `new` in one of their files.
fn with_planted(file: &str, old: &str, new: &str) -> Ended {
    let folder = tempfile::tempdir().unwrap();
    for source in
        std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/engine/src/compute/cuda/kernels"))
            .unwrap()
            .flatten()
    {
        std::fs::copy(source.path(), folder.path().join(source.file_name())).unwrap();
    }
    let text = std::fs::read_to_string(folder.path().join(file)).unwrap();
    assert!(text.contains(old));
    std::fs::write(folder.path().join(file), text.replacen(old, new, 1)).unwrap();
    let ended = on_gpus(
        rankwise(&["doctor", "--kernels"]),
        &[("STANDIN_KERNELS", folder.path().to_str().unwrap())],
    );
    assert!(!ended.status.success(), "{}", ended.stdout);
    ended
}

#[test]
fn it_checks_and_times_the_kernels_and_nccl() {
    let findings =
        json_lines(&on_gpus(rankwise(&["doctor", "--json", "--require=cuda,nccl"]), &[]));
    let kernels = [
        "kernels: attention bf16",
        "kernels: matmul f32",
        "kernels: adamw bf16",
        "kernels: reductions",
    ];
    let calls =
        ["nccl: copies", "nccl: device calls", "nccl: mismatch", "nccl: all-reduce", "nccl: abort"];
    for check in ["cuda", "cublas", "nccl"].iter().chain(&kernels).chain(&calls) {
        let is_it = |found: &Value| found["check"] == *check && found["status"] == "ok";
        assert!(findings.iter().any(is_it), "{check}: {findings:?}");
    }
}

#[test]
fn a_piece_that_is_required_and_missing_is_a_failure() {
    for (piece, variable, check) in [
        ("nccl", ("STANDIN_GPUS", "0"), "FAILED  nccl"),
        ("cuda", ("STANDIN_GPUS", "0"), "FAILED  cuda"),
        ("cuda", ("STANDIN_CAPABILITY", "70"), "FAILED  kernels"),
    ] {
        let ended = on_gpus(
            rankwise(&["doctor", "--require", piece]),
            &[variable, ("STANDIN_MEMORY", "1000000")],
        );
        assert_eq!(ended.status.code(), Some(1));
        assert_says(ended.stdout, &[check]);
    }
}

#[test]
fn under_a_launcher_a_gpu_that_cannot_train_is_a_failure_too() {
    let command =
        rankwise(&["run", "-n", "1", "--", crate::cli::RANKWISE, "doctor", "--require=cuda"]);
    let ended = on_gpus(command, &[("STANDIN_CAPABILITY", "70")]);
    assert!(!ended.status.success());
    assert_says(ended.stdout, &["FAILED  kernels"]);
}

#[test]
fn a_missing_barrier_is_caught() {
    let ended = with_planted("prelude.cu", "__syncthreads();", "");
    assert_says(ended.stderr, &["broken contract", "shared memory with no barrier"]);
}

#[test]
fn an_overrun_is_caught() {
    let ended = with_planted("fill.cu", "FOR_THREADS(i, len)", "FOR_THREADS(i, len + 1)");
    assert_says(ended.stderr, &["broken contract: a kernel overruns its allocation, in fill"]);
}

#[test]
fn a_wrong_result_is_caught() {
    let ended = with_planted("swiglu.cu", "above * gate * open", "above * gate");
    assert_says(ended.stdout, &["FAILED  kernels: swiglu f32", "ok      kernels: attention f32"]);
}

/// Loading a library looks up every symbol that rankwise uses.
#[test]
#[ignore = "it needs an active Python with scripts/nvidia-requirements.txt, which .ci/run gives it"]
fn nvidias_own_libraries_are_found_among_pythons_packages_and_have_every_symbol() {
    let findings = json_lines(&run(&["doctor", "--json"]));
    for (check, version) in [("cublas", "version 12."), ("nccl", "version 2.")] {
        assert_says(
            &findings.iter().find(|found| found["check"] == check).unwrap()["detail"],
            &[version],
        );
    }
}
