//! `rankwise export`.

use std::path::PathBuf;

use rankwise::config::ExportDtype;
use rankwise::train::Export;

use crate::settings::print_line;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// A checkpoint's folder, or a run's output folder for its newest checkpoint
    checkpoint: PathBuf,
    /// The folder to write the model or the adapter in
    output: PathBuf,
    /// The model that the run began with, if it has moved or the checkpoint is from rankwise 0.1
    #[arg(long)]
    model: Option<PathBuf>,
    /// The type of the weights, as for train.export_dtype
    #[arg(long, value_enum, default_value = "auto")]
    dtype: Dtype,
    /// Add a LoRA run's adapters into the model's weights
    #[arg(long)]
    merge: bool,
    /// Write the adapters alone, though the run had lora.merge
    #[arg(long, conflicts_with = "merge")]
    no_merge: bool,
    /// Replace a model that is in the output folder
    #[arg(long)]
    overwrite: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Dtype {
    Auto,
    Source,
    F32,
    Bf16,
    F16,
}

pub(crate) fn main(arguments: &Arguments) -> anyhow::Result<()> {
    let mut export = Export::new(&arguments.checkpoint);
    export.model.clone_from(&arguments.model);
    export.dtype = match arguments.dtype {
        Dtype::Auto => ExportDtype::Auto,
        Dtype::Source => ExportDtype::Source,
        Dtype::F32 => ExportDtype::F32,
        Dtype::Bf16 => ExportDtype::BF16,
        Dtype::F16 => ExportDtype::F16,
    };
    export.merge = (arguments.merge || arguments.no_merge).then_some(arguments.merge);
    export.overwrite = arguments.overwrite;
    let step = export.write(&arguments.output)?;
    print_line(format_args!("saved step {step} in {}", arguments.output.display()))
}
