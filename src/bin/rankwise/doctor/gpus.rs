//! Checks and times the CUDA and NCCL paths, on a machine that needs nothing but this program.

use std::time::{Duration, Instant};

use anyhow::ensure;
use bytesize::ByteSize;
use rankwise::config::DeviceChoice;
use rankwise::{
    Buffer, CommunicationBackend, Config, Device, DeviceBuffer, Error, Group, Pending, ReduceOp,
    Session, bf16,
};

use super::{Finding, Report, Status, check_job, finding, under};

const SUM: ReduceOp = ReduceOp::Sum;
const LARGE_BYTES: usize = 64 << 20;
/// Copies are timed with several in flight, as offloading has them. `benches/peers/torch_copies.py` does the same.
const COPIES: usize = 4;
const COPY_BYTES: usize = 32 << 20;
/// A figure is the best of this many tries.
const TRIES: usize = 3;

fn all_gpus() -> rankwise::Result<Vec<Device>> {
    (0..Device::cuda_count()?).map(Device::cuda).collect()
}

/// Whether the driver, cuBLAS and NCCL are there. The last two are looked for even with no GPU.
pub(super) fn libraries() -> impl Iterator<Item = Finding> {
    let gpus = all_gpus().map(|gpus| Vec::from_iter(gpus.iter().map(Device::to_string)).join(", "));
    #[cfg(feature = "cuda")]
    let versions = [
        rankwise_engine::compute::cuda::cublas_version(),
        rankwise_engine::library::nccl::version(),
    ];
    #[cfg(not(feature = "cuda"))]
    let versions = [gpus.clone(), gpus.clone()];
    let has_gpus = gpus.is_ok();
    let of_library = move |(check, version): (&str, rankwise::Result<String>)| match version {
        Ok(version) if has_gpus => finding(check, Status::Ok, format!("version {version}")),
        Ok(version) => finding(
            check,
            Status::Unavailable,
            format!("it needs CUDA; version {version} is installed"),
        ),
        Err(error) if has_gpus => finding(check, Status::Unavailable, error.to_string()),
        Err(_) => finding(check, Status::Unavailable, "it needs CUDA"),
    };
    let driver = match gpus {
        Ok(names) => finding("cuda", Status::Ok, names),
        Err(error) => finding("cuda", Status::Unavailable, error.to_string()),
    };
    [driver].into_iter().chain(["cublas", "nccl"].into_iter().zip(versions).map(of_library))
}

/// Why the kernels do not load, for each GPU on which they do not.
pub(super) fn unfit_gpus() -> Vec<Finding> {
    #[cfg(feature = "cuda")]
    let causes =
        all_gpus().into_iter().flatten().filter_map(|gpu| super::kernels::Bench::new(&gpu).err());
    #[cfg(not(feature = "cuda"))]
    let causes = all_gpus().err().into_iter();
    causes.map(|cause| finding("kernels", Status::Unavailable, cause.to_string())).collect()
}

/// Checks the kernels on the first GPU of each model.
#[cfg_attr(not(feature = "cuda"), expect(unused_variables, reason = "there is no GPU"))]
pub(super) fn check_kernels(report: &mut Report) -> anyhow::Result<()> {
    let mut gpus = all_gpus().unwrap_or_default();
    gpus.dedup_by_key(|gpu| gpu.to_string().split_once(' ').map(|(_, model)| model.to_owned()));
    #[cfg(feature = "cuda")]
    for gpu in gpus {
        match super::kernels::Bench::new(&gpu) {
            Ok(bench) => report.add(bench.findings())?,
            Err(error) => {
                report.add([finding("kernels", Status::Unavailable, error.to_string())])?
            }
        }
    }
    Ok(())
}

/// Runs a rank on each GPU, as threads.
pub(super) fn check_machine(mut config: Config, report: &mut Report) -> anyhow::Result<()> {
    let no = |check, why: String| finding(check, Status::Unavailable, why);
    let found = Vec::from_iter(libraries());
    let has_nccl = found.iter().any(|it| it.check == "nccl" && it.status == Status::Ok);
    report.add(found)?;
    let Ok(gpus) = all_gpus() else { return Ok(()) };
    check_kernels(report)?;
    (config.cluster.device, config.cluster.world_size) =
        (DeviceChoice::Cuda(None), gpus.len().max(2));
    report.add(under("staged", check_job(&config)))?;
    if !has_nccl {
        return Ok(());
    }
    (config.cluster.backend, config.cluster.world_size) = (CommunicationBackend::NCCL, gpus.len());
    report.add(under("nccl", check_job(&config)))?;
    if gpus.len() == 1 {
        return report.add([no(
            "nccl: between GPUs",
            "with one GPU, neither links nor aborts are checked".to_owned(),
        )]);
    }
    (config.cluster.world_size, config.collective.check_signatures) = (2, false);
    let aborted = rankwise::run(&config, |session| check_abort(&session));
    report.add(under("nccl", aborted.map(|mut all| all.swap_remove(0))))
}

/// Nothing unless the rank has a GPU. The calls are collectives.
pub(super) fn check_rank(session: &Session, config: &Config) -> anyhow::Result<Vec<Finding>> {
    let (world, device) = (session.world(), session.device()?);
    if device.ordinal().is_none() {
        return Ok(Vec::new());
    }
    let copies = time_copies(&device)?;
    check_calls(world, &device)?;
    check_calls(&session.group(&[session.rank()])?, &device)?;
    let ordered = world.stream_ordered().in_program_order();
    check_calls(&ordered, &device)?;
    ordered.confirm().wait()?;
    let mismatch = check_mismatch(session, config, &device)?;
    let mut times = Vec::new();
    for bytes in [8, 1 << 20, LARGE_BYTES] {
        let (_, time) = best_time(device.zeros::<f32>(bytes / 4)?, |buffer| {
            world.all_reduce(buffer, SUM).wait()
        })?;
        times.push(format!("{} in {time:.1?}", ByteSize(bytes as u64)));
    }
    let found = [
        finding("copies", Status::Ok, copies),
        check_tensors(session)?,
        finding(
            "device calls",
            Status::Ok,
            "every kind gives the right values, in stream order too",
        ),
        finding(
            "all-reduce",
            Status::Ok,
            format!("on {} ranks: {}", world.size(), times.join(", ")),
        ),
    ];
    Ok(found.into_iter().chain(mismatch).collect())
}

/// Rank 1 gives another length, behind a call that may still be on the device.
fn check_mismatch(
    session: &Session,
    config: &Config,
    device: &Device,
) -> anyhow::Result<Option<Finding>> {
    if session.world_size() == 1 || !config.collective.check_signatures {
        return Ok(None);
    }
    let group = session.group(session.world().members())?.stream_ordered().in_program_order();
    let earlier = group.all_reduce(device.zeros::<f32>(1 << 20)?, SUM);
    let wrong =
        group.all_reduce(device.zeros::<f32>(4 + usize::from(session.rank() == 1))?, SUM).wait();
    ensure!(matches!(wrong, Err(Error::Mismatch { .. })), "calls of two lengths gave {wrong:?}");
    drop(earlier);
    device.zeros::<f32>(1)?.download().wait()?;
    Ok(Some(finding(
        "mismatch",
        Status::Ok,
        "calls of two lengths were refused, and the GPU goes on",
    )))
}

fn check_tensors(session: &Session) -> anyhow::Result<Finding> {
    use rankwise::nn::{self, candle_core};

    let Some(ordinal) = session.device()?.ordinal().filter(|_| cfg!(feature = "candle-cuda"))
    else {
        return Ok(finding("tensors", Status::Unavailable, "build with `--features candle-cuda`"));
    };
    let own = candle_core::Tensor::arange(0_f32, 1000.0, &candle_core::Device::new_cuda(ordinal)?)?;
    let sums = nn::all_reduce::<f32>(session.world(), &[own.sqr()?, own], SUM)?;
    let expected = (0..1000).map(|value| (value * session.world_size()) as f32);
    ensure!(
        sums[1].to_vec1::<f32>()?.into_iter().eq(expected),
        "candle's tensors gave a wrong sum"
    );
    Ok(finding("tensors", Status::Ok, "candle's tensors are reduced on the GPU"))
}

fn best_time<B>(
    mut buffers: B,
    call: impl Fn(B) -> rankwise::Result<B>,
) -> anyhow::Result<(B, Duration)> {
    let mut best = Duration::MAX;
    for _ in 0..TRIES {
        let start = Instant::now();
        buffers = call(buffers)?;
        best = best.min(start.elapsed());
    }
    Ok((buffers, best))
}

fn time_copies(device: &Device) -> anyhow::Result<String> {
    fn copy_all<A: Buffer, B: Buffer<Element = A::Element>>(
        device: &Device,
        pairs: Vec<(A, B)>,
    ) -> anyhow::Result<(Vec<(B, A)>, f64)> {
        let (pairs, time) = best_time(pairs, |pairs| {
            let copies = Vec::from_iter(pairs.into_iter().map(|(from, to)| device.copy(from, to)));
            copies.into_iter().map(Pending::wait).collect()
        })?;
        let rate = (COPIES * COPY_BYTES) as f64 / time.as_secs_f64() / 1e9;
        Ok((pairs.into_iter().map(|(from, to)| (to, from)).collect(), rate))
    }
    let values = Vec::from_iter(0..COPY_BYTES as u32 / 4);
    let pair = |_| Ok((device.upload(values.clone()).wait()?, device.pinned(values.len())?));
    let (pairs, down) = copy_all(device, (0..COPIES).map(pair).collect::<rankwise::Result<_>>()?)?;
    ensure!(
        pairs.iter().all(|(pinned, _)| **pinned == values),
        "a copy from {device} gave wrong values"
    );
    let blank = pairs.into_iter().map(|(pinned, _)| Ok((pinned, device.zeros(values.len())?)));
    let (pairs, up) = copy_all(device, blank.collect::<rankwise::Result<_>>()?)?;
    for (buffer, _) in pairs {
        ensure!(buffer.download().wait()?.1 == values, "a copy to {device} gave wrong values");
    }
    Ok(format!("pinned memory to {device} at {up:.1} GB/s, and back at {down:.1} GB/s"))
}

/// Part `p` of the input of rank `r` holds `r * ranks + p` throughout.
fn check_calls(group: &Group, device: &Device) -> anyhow::Result<()> {
    const PART: usize = 1000;
    let (me, ranks, last) = (group.rank(), group.size(), group.size() - 1);
    let parts = |count: usize, value: &dyn Fn(usize) -> usize| {
        Vec::from_iter((0..count * PART).map(|index| value(index / PART) as f32))
    };
    let own = |count| device.upload(parts(count, &|part| me * ranks + part)).wait();
    let blank = |count: usize| device.zeros::<f32>(count * PART);
    let check = |call: &str, output: DeviceBuffer<f32>, value: &dyn Fn(usize) -> usize| {
        let values = output.download().wait()?.1;
        ensure!(
            values == parts(values.len() / PART, value),
            "{call} on {device} gave wrong values"
        );
        Ok(())
    };
    let (sum, at_root) =
        (|part| ranks * (ranks * last / 2 + part), |count| if me == last { count } else { 0 });
    check("all-reduce", group.all_reduce(own(2)?, SUM).wait()?, &sum)?;
    check("a maximum", group.all_reduce(own(2)?, ReduceOp::Max).wait()?, &|part| {
        last * ranks + part
    })?;
    check("reduce", group.reduce(own(1)?, SUM, last).wait()?, &|_| {
        if me == last { sum(0) } else { me * ranks }
    })?;
    check("broadcast", group.broadcast(own(1)?, last).wait()?, &|_| last * ranks)?;
    check("all-gather", group.all_gather(own(1)?, blank(ranks)?).wait()?.1, &|from| from * ranks)?;
    check("reduce-scatter", group.reduce_scatter(own(ranks)?, blank(1)?, SUM).wait()?.1, &|_| {
        sum(me)
    })?;
    check("all-to-all", group.all_to_all(own(ranks)?, blank(ranks)?).wait()?.1, &|from| {
        from * ranks + me
    })?;
    check("gather", group.gather(own(1)?, blank(at_root(ranks))?, last).wait()?.1, &|from| {
        from * ranks
    })?;
    check("scatter", group.scatter(own(at_root(ranks))?, blank(1)?, last).wait()?.1, &|_| {
        last * ranks + me
    })?;
    for fused in group.all_reduce_many(vec![own(1)?, own(2)?], SUM).wait()? {
        check("a fused all-reduce", fused, &sum)?;
    }
    let (sent, before) = (group.send(own(1)?, (me + 1) % ranks, 1), (me + last) % ranks);
    check("receive", group.receive(blank(1)?, before, 1).wait()?, &|_| before * ranks)?;
    sent.wait()?;
    let halves =
        group.all_reduce(device.upload(vec![bf16::ONE; PART]).wait()?, ReduceOp::Average).wait()?;
    ensure!(
        halves.download().wait()?.1 == [bf16::ONE; PART],
        "an average of halves gave wrong values"
    );
    Ok(group.barrier().wait()?)
}

/// Rank 1 leaves out a call, so rank 0's kernel waits until it is aborted.
fn check_abort(session: &Session) -> anyhow::Result<Vec<Finding>> {
    let (group, device) = (session.group(&[0, 1])?, session.device()?);
    group.barrier().wait()?;
    if session.rank() == 0 {
        let late = group
            .with_timeout(Duration::from_secs(1))
            .all_reduce(device.zeros::<f32>(1000)?, SUM)
            .wait();
        ensure!(matches!(late, Err(Error::Timeout { .. })), "a call with no partner gave {late:?}");
    }
    check_calls(session.world(), &device)?;
    Ok(vec![finding(
        "abort",
        Status::Ok,
        "a call with no partner timed out, and other groups go on",
    )])
}
