//! The peak bytes that one step allocates beyond what lasts between steps, counted by the global
//! allocator in each rank's own process. The model has the sizes of SmolLM2-135M.

use std::alloc::{GlobalAlloc, Layout, System};
use std::process::{Command, Stdio};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, ensure};
use rankwise::config::Loader;
use rankwise::train::Trainer;

const SETTINGS: &str = "
model = { hidden_size = 576, intermediate_size = 1536, num_hidden_layers = 30, vocab_size = 49152 }
tensor_parallel = { sequence_parallel = true }
train = { steps = 2, global_batch = 1, threads = 1 }
";

static LIVE: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: it passes each call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        PEAK.fetch_max(LIVE.fetch_add(layout.size(), Relaxed) + layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Prints the peak of the second step, since the first makes the optimizer's state.
fn be_a_rank() -> Result<()> {
    let loader = Loader::new().text(SETTINGS)?;
    let config =
        std::env::args().skip(1).try_fold(loader, |loader, set| loader.set(&set))?.load()?;
    let measure = |session| {
        let mut trainer = Trainer::new(&session, &config)?;
        trainer.step()?;
        let lasting = LIVE.load(Relaxed);
        PEAK.store(lasting, Relaxed);
        trainer.step()?;
        println!("{}", PEAK.load(Relaxed) - lasting);
        Ok::<_, rankwise::train::Error>(())
    };
    Ok(rankwise::run(&config, measure).map(drop)?)
}

/// The MiB of the rank that needs the most, for one row of `tokens`. Spaces separate the `overrides`.
fn peak(
    ranks: usize,
    tokens: usize,
    [heads, key_values]: [usize; 2],
    overrides: &str,
) -> Result<f64> {
    let data = tempfile::Builder::new().suffix(".jsonl").tempfile()?;
    let ids = Vec::from_iter((0..=tokens).map(|at| at * at % 49152));
    std::fs::write(&data, serde_json::json!({"input_ids": ids}).to_string())?;
    let mut command = Command::new(env!("CARGO_BIN_EXE_rankwise"));
    command.args(["run", "-n", &ranks.to_string(), "--"]).arg(std::env::current_exe()?).args([
        format!("data.path={}", data.path().display()),
        format!("train.seq_len={}", tokens + 1),
        format!("model.num_attention_heads={heads}"),
        format!("model.num_key_value_heads={key_values}"),
    ]);
    command.args(overrides.split_whitespace());
    let output = command.stderr(Stdio::inherit()).output()?;
    ensure!(output.status.success(), "a rank has failed");
    let text = String::from_utf8(output.stdout)?;
    let bytes = text.split_whitespace().filter_map(|word| word.parse::<u64>().ok()).max();
    Ok(bytes.context("no rank gave a figure")? as f64 / f64::from(1 << 20))
}

fn main() -> Result<()> {
    if std::env::var_os("RANKWISE_RANK").is_some() {
        return be_a_rank();
    }
    let mut first = None;
    for level in 0..4 {
        let own =
            peak(1, 1024, [9, 3], &format!("tensor_parallel.memory_optimization_level={level}"))?;
        println!("level {level}: {own:.0} MiB, {:.1}%", 100.0 * own / *first.get_or_insert(own));
    }
    for (title, tokens, heads, model, axis) in [
        ("8 heads", 1024, [8, 4], "", "tensor_parallel.tp_size"),
        (
            "4 layers and 8,192 tokens",
            8192,
            [9, 3],
            "model.num_hidden_layers=4",
            "context_parallel.cp_size",
        ),
    ] {
        let on = |ranks| peak(ranks, tokens, heads, &format!("{model} {axis}={ranks}"));
        let (one, two) = (on(1)?, on(2)?);
        println!(
            "{title}: {one:.0} MiB on one rank, {two:.0} with {axis} = 2, {:.1}%",
            100.0 * two / one
        );
    }
    Ok(())
}
