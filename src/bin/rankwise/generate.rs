//! `rankwise generate`.

use std::io::{self, IsTerminal, Write};
use std::ops::ControlFlow;
use std::path::PathBuf;

use anyhow::{Context, ensure};
use rankwise::config::Loader;
use rankwise::train::{Generator, Prompt, Sampling};
use rankwise::{Config, Session};

use crate::settings::{Common, print_line, printable};

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// A model's folder or its name on the hub, or an adapter's folder
    model: PathBuf,
    /// What to answer [default: each line of standard input, as the turns of one chat]
    #[arg(long, allow_hyphen_values = true)]
    prompt: Option<String>,
    /// The chat's system message
    #[arg(long, allow_hyphen_values = true, conflicts_with = "raw")]
    system: Option<String>,
    /// Continue the prompt as plain text, without the chat template
    #[arg(long)]
    raw: bool,
    /// The folder of a LoRA adapter for the model
    #[arg(long)]
    adapter: Option<PathBuf>,
    /// The most tokens of an answer
    #[arg(long, value_name = "COUNT", default_value_t = Sampling::default().max_new_tokens)]
    max_new_tokens: usize,
    /// Sample at this temperature [default: greedy decoding]
    #[arg(long)]
    temperature: Option<f64>,
    /// Sample only from this many of the likeliest tokens
    #[arg(long, value_name = "COUNT", requires = "temperature")]
    top_k: Option<usize>,
    /// Sample only from the likeliest tokens whose probabilities add up to this
    #[arg(long, value_name = "SHARE", requires = "temperature")]
    top_p: Option<f64>,
    /// The random seed for sampling [default: a new one each time]
    #[arg(long, requires = "temperature")]
    seed: Option<u64>,
    #[command(flatten)]
    common: Common,
}

impl Arguments {
    fn config(&self) -> anyhow::Result<Config> {
        let mut config = self.common.load(Loader::new(), None)?;
        let has = |file| self.model.join(file).exists();
        // As in `transformers`, an adapter that lies beside a model's weights is used with them.
        let own_adapter = has("adapter_config.json").then(|| self.model.clone());
        let has_weights = has("model.safetensors") || has("model.safetensors.index.json");
        if own_adapter.is_none() || has_weights || self.adapter.is_some() {
            config.model.path = Some(self.model.clone());
        }
        config.lora.path = self.adapter.clone().or(own_adapter).or(config.lora.path);
        if !Session::is_launched(&config)? {
            config.cluster.world_size =
                config.cluster.world_size.max(config.tensor_parallel.tp_size);
        }
        Ok(config)
    }

    fn sampling(&self) -> Sampling {
        let mut sampling = Sampling::default();
        (sampling.max_new_tokens, sampling.top_k) = (self.max_new_tokens, self.top_k);
        sampling.temperature = self.temperature.unwrap_or(sampling.temperature);
        sampling.top_p = self.top_p.unwrap_or(sampling.top_p);
        sampling.seed = self.seed.unwrap_or_else(rand::random);
        sampling
    }
}

pub(crate) fn main(arguments: &Arguments) -> anyhow::Result<()> {
    let config = arguments.config()?;
    let serve = |session: Session| -> anyhow::Result<()> {
        let mut config = config.clone();
        if config.tensor_parallel.tp_size == 1 {
            config.tensor_parallel.tp_size = session.world_size();
        }
        let mut generator = Generator::new(&session, &config)?;
        if session.rank() == 0 {
            return lead(&session, &mut generator, arguments)
                .inspect_err(|error| session.abort(format!("{error:#}")));
        }
        while has_prompt(&session, false)? {
            generator.generate(&Prompt::Tokens(Vec::new()), &Sampling::default(), |_| {
                ControlFlow::Continue(())
            })?;
        }
        Ok(())
    };
    rankwise::run(&config, serve).map(drop)
}

/// What rank 0 says. The others wait for as long as the user types.
fn has_prompt(session: &Session, own: bool) -> rankwise::Result<bool> {
    let mut flag = [own];
    session.world().with_timeout(None).blocking().broadcast(&mut flag, 0)?;
    Ok(flag[0])
}

/// The next line of standard input that is not blank.
fn read_prompt() -> anyhow::Result<Option<String>> {
    loop {
        if io::stdin().is_terminal() {
            let _ = io::stderr().write_all(b"> ");
        }
        match io::stdin().lines().next().transpose().context("could not read standard input")? {
            Some(line) if line.trim().is_empty() => {}
            line => return Ok(line),
        }
    }
}

fn lead(session: &Session, generator: &mut Generator, arguments: &Arguments) -> anyhow::Result<()> {
    let (sampling, is_json) = (arguments.sampling(), arguments.common.json);
    let is_chat = !arguments.raw && (generator.has_chat_template() || arguments.system.is_some());
    if !is_chat && !arguments.raw {
        tracing::info!(
            "the model has no chat template, so it goes on from the prompt as plain text"
        );
    }
    let mut messages = Vec::from_iter(arguments.system.clone().map(|it| ("system".to_owned(), it)));
    let (mut given, mut answers) = (arguments.prompt.clone(), 0);
    while let Some(text) = if arguments.prompt.is_some() { given.take() } else { read_prompt()? } {
        messages.push(("user".to_owned(), text.clone()));
        let prompt = if is_chat { Prompt::Chat(messages.clone()) } else { Prompt::Text(text) };
        let (mut output, is_terminal) = (io::stdout(), io::stdout().is_terminal());
        let show = |text: &str| {
            let text = if is_terminal { printable(text) } else { text.to_owned() };
            // The line's end then reports the failure.
            let is_shown =
                is_json || output.write_all(text.as_bytes()).and_then(|()| output.flush()).is_ok();
            if is_shown { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        };
        has_prompt(session, true)?;
        let made = generator.generate(&prompt, &sampling, show)?;
        print_line(if is_json { serde_json::to_string(&made)? } else { String::new() })?;
        if !made.is_finished && !is_json {
            tracing::warn!("the answer was cut at --max-new-tokens {}", sampling.max_new_tokens);
        }
        messages.push(("assistant".to_owned(), made.text));
        answers += 1;
    }
    ensure!(
        answers > 0 || io::stdin().is_terminal(),
        "there is no prompt; give --prompt, or lines on standard input"
    );
    has_prompt(session, false)?;
    Ok(())
}
