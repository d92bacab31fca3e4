//! `rankwise bench`: times a collective through the public API, and checks what it gives.

mod case;

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{bail, ensure};
use bytesize::ByteSize;
use case::{Case, Op, Sample};
use clap::ValueEnum;
use futures_util::FutureExt;
use rankwise::config::{Loader, same_name};
use rankwise::{DType, Element, Group, ReduceOp, Session, bf16, f16};
use serde::Serialize;

use crate::settings::{Common, parse_bytes, print_line};

const WARM_UP_BATCHES: usize = 2;
const TIMED_BATCHES: usize = 9;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// A TOML file with [cluster] and [collective] settings; without one, two ranks
    config: Option<PathBuf>,
    #[command(flatten)]
    common: Common,
    /// The collective; those that reduce take the sum
    #[arg(long, default_value = "all-reduce", ignore_case = true)]
    op: Op,
    /// The element type
    #[arg(long, default_value = "f32", value_parser = parse_dtype)]
    dtype: DType,
    /// Sizes of the largest buffer of a call, rounded down to whole elements for each rank
    #[arg(long, value_delimiter = ',', value_parser = parse_bytes)]
    #[arg(default_value = "8,4KiB,64KiB,1MiB,16MiB,128MiB")]
    bytes: Vec<usize>,
    /// Where the calls are made
    #[arg(long, default_value = "arbiter", ignore_case = true)]
    caller: Caller,
    /// Where the buffers are
    #[arg(long, default_value = "heap", ignore_case = true)]
    buffers: Buffers,
}

#[derive(Clone, Copy, ValueEnum)]
enum Buffers {
    /// In ordinary memory
    Heap,
    /// In the session's shared memory, which this machine's ranks read in place
    Shared,
}

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
enum Caller {
    /// On the rank's own arbiter, awaiting each call
    Arbiter,
    /// On an ordinary thread, with the blocking calls
    Thread,
}

impl Caller {
    async fn all_reduce<T: Element>(
        self,
        world: &Group,
        own: T,
        op: ReduceOp,
    ) -> rankwise::Result<T> {
        let mut values = vec![own];
        match self {
            Self::Arbiter => values = world.all_reduce(values, op).await?,
            Self::Thread => world.blocking().all_reduce(&mut values, op)?,
        }
        Ok(values[0])
    }

    async fn barrier(self, world: &Group) -> rankwise::Result<()> {
        if self == Self::Arbiter { world.barrier().await } else { world.blocking().barrier() }
    }
}

#[derive(Serialize)]
struct Measurement {
    op: Op,
    dtype: DType,
    ranks: usize,
    caller: Caller,
    bytes: usize,
    median_us: f64,
    algbw_gb_s: f64,
    busbw_gb_s: f64,
    wrong: u64,
}

fn parse_dtype(name: &str) -> Result<DType, String> {
    let names: Vec<_> = DType::ALL.iter().map(|dtype| dtype.name()).collect();
    let found = DType::ALL.iter().copied().find(|dtype| same_name(dtype.name(), name));
    found.ok_or(format!("expected one of {}", names.join(", ")))
}

pub(crate) fn main(arguments: &Arguments) -> anyhow::Result<()> {
    let Arguments { op, dtype, caller, buffers, ref common, .. } = *arguments;
    let config =
        common.load(Loader::new().text("cluster.world_size = 2")?, arguments.config.as_deref())?;
    let sizes = if op == Op::Barrier { &[0] } else { arguments.bytes.as_slice() };
    let bench_rank = |session: Session| {
        check_memory(sizes, session.local_ranks() * op.buffers())?;
        if session.rank() == 0 && !common.json {
            print_line("       bytes     median µs    algbw GB/s    busbw GB/s     wrong")?;
        }
        let mut wrong = 0;
        for &bytes in sizes {
            let own = session.clone();
            let measure = move || measure_as(dtype, own, op, (bytes, buffers), caller);
            let measured = match caller {
                Caller::Arbiter => session.spawn(measure).wait()??,
                Caller::Thread => {
                    measure().now_or_never().unwrap_or(Err(rankwise::Error::Closed.into()))?
                }
            };
            wrong += measured.wrong;
            if session.rank() == 0 {
                print_line(if common.json {
                    serde_json::to_string(&measured)?
                } else {
                    measured.row()
                })?;
            }
        }
        // The others must not end the job before rank 0 has reported.
        session.world().blocking().barrier()?;
        ensure!(wrong == 0, "{wrong} elements were wrong");
        Ok(())
    };
    rankwise::run(&config, bench_rank).map(drop)
}

fn check_memory(sizes: &[usize], buffers: usize) -> anyhow::Result<()> {
    let limit = rankwise_engine::host::memory_limit().unwrap_or(u64::MAX);
    match sizes.iter().find(|&&bytes| (bytes as u64).saturating_mul(buffers as u64) > limit) {
        Some(&bytes) => {
            bail!(
                "--bytes: {buffers} buffers of {} do not fit in {}",
                ByteSize(bytes as u64),
                ByteSize(limit)
            )
        }
        None => Ok(()),
    }
}

async fn measure_as(
    dtype: DType,
    session: Session,
    op: Op,
    buffers: (usize, Buffers),
    caller: Caller,
) -> anyhow::Result<Measurement> {
    macro_rules! dispatch {
        ($($variant:ident: $type:ty),*) => {
            match dtype {
                $(DType::$variant => Ok(measure::<$type>(&session, op, buffers, caller).await?),)*
                other => bail!("{other} cannot be timed"),
            }
        };
    }
    dispatch!(F16: f16, BF16: bf16, F32: f32, F64: f64, I8: i8, U8: u8, I16: i16, U16: u16, I32: i32, U32: u32, I64: i64, U64: u64, Bool: bool)
}

/// The median, over batches, of the slowest rank's mean time for a call.
async fn measure<T: Sample>(
    session: &Session,
    op: Op,
    (bytes, buffers): (usize, Buffers),
    caller: Caller,
) -> rankwise::Result<Measurement> {
    let (world, mut case) = (session.world(), Case::<T>::new(session, op, bytes, buffers)?);
    let bytes = case.bytes();
    let calls = if bytes <= 64 << 10 {
        60
    } else if bytes <= 4 << 20 {
        20
    } else {
        3
    };
    let mut means = Vec::new();
    for _ in 0..WARM_UP_BATCHES + TIMED_BATCHES {
        case.fill();
        caller.barrier(world).await?;
        let start = Instant::now();
        for _ in 0..calls {
            case.call(caller).await?;
        }
        let mean = start.elapsed().as_secs_f64() * 1e6 / f64::from(calls);
        means.push(caller.all_reduce(world, mean, ReduceOp::Max).await?);
    }
    let timed = &mut means[WARM_UP_BATCHES..];
    timed.sort_by(f64::total_cmp);
    let median_us = timed[TIMED_BATCHES / 2];

    case.fill();
    case.call(caller).await?;
    let wrong = caller.all_reduce(world, case.wrong(), ReduceOp::Sum).await?;
    let (ranks, algbw_gb_s) = (world.size(), bytes as f64 / median_us / 1e3);
    let busbw_gb_s = algbw_gb_s * op.bus_factor(ranks);
    Ok(Measurement {
        op,
        dtype: T::DTYPE,
        ranks,
        caller,
        bytes,
        median_us,
        algbw_gb_s,
        busbw_gb_s,
        wrong,
    })
}

impl Measurement {
    fn row(&self) -> String {
        let Self { bytes, median_us, algbw_gb_s, busbw_gb_s, wrong, .. } = self;
        format!("{bytes:>12}{median_us:>14.2}{algbw_gb_s:>14.3}{busbw_gb_s:>14.3}{wrong:>10}")
    }
}
