//! `rankwise init`: writes settings that train at once, for the user to go on from.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};

use crate::doctor::Piece;
use crate::settings::print_line;

const STARTER: &str = include_str!("starter.toml");
const SAMPLE_FILE: &str = "sample.txt";
const SAMPLE: &str = concat!(
    include_str!("../../../../docs/collectives.md"),
    include_str!("../../../../docs/training.md"),
);
const FRESH_MODEL: &str =
    "hidden_size = 128\nnum_hidden_layers = 3\nnum_attention_heads = 4\nnum_key_value_heads = 2";

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// The file to write
    #[arg(default_value = "rankwise.toml")]
    config: PathBuf,
    /// A model to fine-tune: a folder, or a name on the Hugging Face hub [default: a small fresh one]
    #[arg(long)]
    model: Option<PathBuf>,
    /// The file or folder to train on [default: sample.txt, which is written beside the settings]
    #[arg(long)]
    data: Option<PathBuf>,
    /// Train a LoRA adapter for that model, and leave its own weights as they are
    #[arg(long, requires = "model")]
    lora: bool,
    /// Replace the file if it exists
    #[arg(long)]
    overwrite: bool,
}

pub(crate) fn main(
    Arguments { config, model, data, lora, overwrite }: &Arguments,
) -> anyhow::Result<()> {
    ensure!(
        config.extension().is_some_and(|it| it.eq_ignore_ascii_case("toml")),
        "{} must name a file that ends in .toml",
        config.display()
    );
    // Training must not be pointed at the folder that it starts from.
    let same = |one: &Path, other: PathBuf| {
        one.canonicalize().is_ok_and(|it| other.canonicalize().is_ok_and(|other| it == other))
    };
    let output = match model.as_ref().is_some_and(|it| same(it, config.with_file_name("trained"))) {
        true => r#""trained-again""#,
        false => r#""trained""#,
    };
    ensure!(*overwrite || !config.exists(), "{} exists; --overwrite replaces it", config.display());
    let (model, steps, global_batch, lr) = match model {
        Some(model) => (
            format!("path = {}", quoted(model)?),
            "30",
            4_usize,
            if *lora { "0.001" } else { "0.0002" },
        ),
        None => (FRESH_MODEL.to_owned(), "100", 16, "0.004"),
    };
    if let Some(data) = data {
        let is_pattern = data.to_string_lossy().contains(['*', '?', '[']);
        ensure!(data.exists() || is_pattern, "--data: there is no {}", data.display());
    }
    let path = match data {
        Some(data) => quoted(&std::path::absolute(data)?)?,
        None => format!("{SAMPLE_FILE:?}"),
    };
    let gpus = usable_gpus()?;
    let (ranks, device, precision) = match gpus {
        Some(gpus) => (gpus, "cuda", "bf16"),
        None => (2, "auto", "f32"),
    };
    let has_nccl = gpus > Some(1) && is_present(Piece::Nccl, "GPUs will talk through the host")?;
    let backend = if has_nccl { r#"backend = "nccl""# } else { r#"# backend = "tcp""# };
    let values = [
        ("{world_size}", &*ranks.to_string()),
        ("{device}", device),
        ("{backend}", backend),
        ("{model}", &*model),
        ("{lora}", if *lora { "rank = 16" } else { "# rank = 16" }),
        ("{data}", &path),
        ("{steps}", steps),
        ("{global_batch}", &global_batch.next_multiple_of(ranks).to_string()),
        ("{lr}", lr),
        ("{precision}", precision),
        ("{output}", output),
    ];
    // One value for each line, so that no user's text is taken for a gap.
    let fill = |line: &str| match values.iter().find(|(gap, _)| line.contains(gap)) {
        Some((gap, value)) => line.replace(gap, value),
        None => line.to_owned(),
    };
    write(config, &STARTER.split_inclusive('\n').map(fill).collect::<String>(), *overwrite)?;
    // One that exists may be the user's own by now.
    let sample = config.with_file_name(SAMPLE_FILE);
    match data {
        None if sample.exists() => {
            print_line(format_args!("the data is {}, as it was", sample.display()))?
        }
        None => write(&sample, SAMPLE, false)?,
        Some(_) => {}
    }
    print_line(format_args!("next: rankwise train {}", shell_word(config)))
}

/// The number of GPUs, if there are any and they can train.
fn usable_gpus() -> anyhow::Result<Option<usize>> {
    let Ok(count) = rankwise::Device::cuda_count() else { return Ok(None) };
    Ok(is_present(Piece::Cuda, "the settings are for the CPU")?.then_some(count))
}

/// If the piece is missing, this prints the `consequence` and the cause.
fn is_present(piece: Piece, consequence: &str) -> anyhow::Result<bool> {
    let Some(cause) = piece.why_missing() else { return Ok(true) };
    print_line(format_args!("{consequence}: {cause}")).map(|()| false)
}

fn shell_word(path: &Path) -> String {
    let text = path.to_string_lossy();
    let text = if text.starts_with('-') { format!("./{text}") } else { text.into_owned() };
    let is_plain = text.chars().all(|it| it.is_alphanumeric() || "./_-".contains(it));
    if is_plain { text } else { format!("'{}'", text.replace('\'', r"'\''")) }
}

/// As a TOML string. A path that exists is made absolute, since the settings may lie elsewhere.
fn quoted(path: &Path) -> anyhow::Result<String> {
    let path = if path.exists() { std::path::absolute(path)? } else { path.to_owned() };
    let text = path.to_str().with_context(|| format!("{} is not UTF-8", path.display()))?;
    Ok(toml::Value::from(text).to_string())
}

fn write(path: &Path, text: &str, overwrite: bool) -> anyhow::Result<()> {
    let create = || {
        path.parent().map_or(Ok(()), std::fs::create_dir_all)?;
        if overwrite { File::create(path) } else { File::create_new(path) }?
            .write_all(text.as_bytes())
    };
    create().with_context(|| format!("could not write {}", path.display()))?;
    print_line(format_args!("wrote {}", path.display()))
}
