//! Generates text with the model that the trainer trains.

mod sampling;

use std::fmt;
use std::ops::ControlFlow;

use bytesize::ByteSize;
use minijinja::Value;
pub use sampling::Sampling;

use super::source::Source;
use super::tokenizer::{Start, Tokenizer};
use super::{Error, Result, device, export};
use crate::group::agreement::{agree_on_each, all_gather_object};
use crate::nn::{Parameters, Store};
use crate::ops::KvCache;
use crate::params::ParamStore;
use crate::sync::{Strategy, Variable};
use crate::train::models::llama::Llama;
use crate::train::models::stages::Stages;
use crate::train::models::weights::First;
use crate::{Config, DType, Group, Mesh, Session};

/// A prompt is read so many tokens at a time, which bounds the activations.
const PROMPT_CHUNK: usize = 512;
const MAX_PROMPT_TOKENS: usize = 1 << 20;

/// The input that a [`Generator`] continues.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Prompt {
    /// Plain text, which is tokenized as the start of a document.
    Text(String),
    /// A conversation as `(role, content)` pairs. The model's chat template formats it and prompts for a reply.
    Chat(Vec<(String, String)>),
    /// Token ids, which also work for a model that has no tokenizer.
    Tokens(Vec<u32>),
}

/// The output that a [`Generator`] produced for one [`Prompt`].
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Generation {
    /// The prompt's token ids.
    pub prompt_tokens: Vec<u32>,
    /// The generated token ids, including the stop token if the model produced one.
    pub tokens: Vec<u32>,
    /// The generated text, without the stop token. It is empty if the model has no tokenizer, and on every rank but 0.
    pub text: String,
    /// Whether the model ended the text with a stop token, as opposed to reaching `max_new_tokens` or being interrupted
    /// by the caller.
    pub is_finished: bool,
}

/// Generates text with a KV cache. Several ranks share the model by tensor parallelism, so `tensor_parallel.tp_size`
/// must equal the world size. [`new`](Self::new) and [`generate`](Self::generate) are blocking collectives, which all
/// ranks must call.
///
/// ```no_run
/// use rankwise::train::{Generator, Prompt, Result, Sampling};
///
/// let mut config = rankwise::Config::default();
/// config.model.path = Some("HuggingFaceTB/SmolLM2-135M-Instruct".into());
/// rankwise::run(&config, |session| -> Result<()> {
///     let question = Prompt::Chat(vec![("user".into(), "What is gravity?".into())]);
///     let mut generator = Generator::new(&session, &config)?;
///     let reply = generator.generate(&question, &Sampling::default(), |_| std::ops::ControlFlow::Continue(()))?;
///     Ok(println!("{}", reply.text))
/// })?;
/// # Ok::<_, rankwise::train::Error>(())
/// ```
pub struct Generator {
    world: Group,
    mesh: Mesh,
    source: Source,
    model: Llama,
    /// The tokens that end a generation.
    ends: Vec<u32>,
    caches: Vec<KvCache>,
    /// The tokens that are in the caches. A prompt that starts with some of them need not compute those again.
    cached: Vec<u32>,
}

fn check_settings(session: &Session, config: &Config) -> Result<()> {
    let (parallel, ranks) = (&config.tensor_parallel, session.world_size());
    if parallel.tp_size != ranks {
        return Err(Error::setting(
            "tensor_parallel.tp_size",
            format!("generating needs it to be the world size, {ranks}"),
        ));
    }
    let for_training = [
        ("tensor_parallel.sequence_parallel", parallel.sequence_parallel),
        ("context_parallel.cp_size", config.context_parallel.cp_size > 1),
        ("pipeline_parallel.pp_size", config.pipeline_parallel.pp_size > 1),
        ("zero", config.is_sharded()),
        ("lora.rank", config.lora.rank.is_some() && config.lora.path.is_none()),
    ];
    match for_training.into_iter().find(|(_, is_set)| *is_set) {
        Some((key, _)) => Err(Error::setting(key, "it is only for training")),
        None if config.model.path.is_none() && config.lora.path.is_none() => {
            Err(Error::setting("model.path", "generating needs a trained model"))
        }
        None => Ok(()),
    }
}

/// This rank's parameters. All are frozen, and keep the type that they are stored in.
fn frozen_variables(source: &Source, mesh: &Mesh) -> Result<Vec<Variable>> {
    let mut variables =
        source.trained_variables((mesh.tp_size(), mesh.tp_rank()), &Default::default())?;
    for variable in &mut variables {
        let dtype = source.weights.as_ref().map_or(DType::F32, |files| files.dtype(&variable.name));
        (variable.is_frozen, variable.pretrained) = (true, Some(dtype));
    }
    Ok(variables)
}

fn check_room(variables: &[Variable], precision: DType, room: Option<u64>) -> Result<()> {
    let bytes =
        |it: &Variable| it.size() * it.pretrained.map_or(0, DType::size).min(precision.size());
    let needed = variables.iter().map(bytes).sum::<usize>() as u64;
    room.filter(|&room| needed > room).map_or(Ok(()), |room| {
        let [needed, room] = [needed, room].map(ByteSize);
        let problem = format!(
            "a rank's weights need {needed}, and it has {room}; divide them among more devices"
        );
        Err(Error::setting("tensor_parallel.tp_size", problem))
    })
}

impl Generator {
    /// Loads the model in `model.path`, with the LoRA adapter in `lora.path` if that is set. If only an adapter is
    /// given, the base model that it names is loaded.
    ///
    /// ZeRO, offloading, `lora.rank`, and sequence, context or pipeline parallelism are refused. Other training settings
    /// are ignored.
    pub fn new(session: &Session, config: &Config) -> Result<Self> {
        let world = session.world();
        check_settings(session, config).inspect_err(|error| world.abort(error))?;
        let mesh = Mesh::new(session, config)?;
        Self::load(session, config, &mesh).inspect_err(|error| {
            world.abort(error);
            mesh.abort(error);
        })
    }

    fn load(session: &Session, config: &Config, mesh: &Mesh) -> Result<Self> {
        let (world, gpu) = (session.world().with_timeout(None), device::open_gpu(session, config)?);
        let source = Source::open(config)?.with_weights()?;
        let digests = [&source.weights, &source.first_adapter]
            .into_iter()
            .flatten()
            .map(|files| files.digest());
        let fields = vec![
            ("model's weights", format!("{:?}", digests.collect::<Result<Vec<_>, _>>()?)),
            (
                "model's config",
                format!(
                    "{:?}",
                    (&source.architecture, &source.lora, config.train.precision, gpu.is_some())
                ),
            ),
        ];
        agree_on_each(&world.named("the model is found"), "their model", Ok(fields))?;
        let (variables, first) =
            (frozen_variables(&source, mesh)?, First::open(&source, 0, world.rank() == 0)?);
        let shared =
            || rankwise_engine::host::memory_limit().map(|it| it / session.local_ranks() as u64);
        let room = gpu.as_ref().map(device::Gpu::free_memory).transpose()?.or_else(shared);
        check_room(&variables, config.train.precision, room)?;
        world.named("weights are checked").blocking().barrier()?;
        let compute = device::compute(session, config, gpu.as_ref())?;
        let store = ParamStore::replicated(
            mesh.clone(),
            &variables,
            &Strategy::default(),
            &config.optimizer,
            compute,
        )?;
        let store = store.load_patiently(|index, range| first.read(&variables[index], range))?;
        world.named("weights are read").blocking().barrier()?;
        let parameters = Parameters::new(Store::from(store));
        Ok(Self {
            model: Llama::new(&source, &Stages::single(&source.architecture), &parameters.params)?,
            ends: ends(&source),
            caches: (0..source.architecture.layers).map(|_| KvCache::default()).collect(),
            cached: Vec::new(),
            world: world.between_hosts(),
            mesh: mesh.clone(),
            source,
        })
    }

    /// Returns whether the model has a chat template, which a [`Prompt::Chat`] needs.
    pub fn has_chat_template(&self) -> bool {
        self.source.tokenizer.as_ref().is_some_and(Tokenizer::has_template)
    }

    /// Continues `prompt` until the model produces a stop token or reaches `max_new_tokens`. `show` receives each
    /// token's text as it is generated, and can return `ControlFlow::Break` to stop early.
    ///
    /// Only rank 0's arguments are used, and the other ranks get the tokens but no text. If a prompt is refused, the
    /// generator stays usable.
    pub fn generate(
        &mut self,
        prompt: &Prompt,
        sampling: &Sampling,
        show: impl FnMut(&str) -> ControlFlow<()>,
    ) -> Result<Generation> {
        let own =
            (self.world.rank() == 0).then(|| sampling.check().and_then(|()| self.encode(prompt)));
        let shared =
            own.as_ref().map(|it| it.as_deref().map(<[u32]>::to_vec).map_err(ToString::to_string));
        let shared = all_gather_object(&self.world, "a prompt is read", Ok(shared))?.swap_remove(0);
        let refused = |problem| Error::setting("prompt", problem);
        let tokens = own.unwrap_or_else(|| shared.unwrap_or(Ok(Vec::new())).map_err(refused))?;
        self.continue_from(tokens, sampling, show).inspect_err(|error| {
            self.cached.clear();
            self.world.abort(error);
            self.mesh.abort(error);
        })
    }

    fn encode(&self, prompt: &Prompt) -> Result<Vec<u32>> {
        let refuse = |problem: &dyn fmt::Display| Error::setting("prompt", problem);
        let missing =
            || refuse(&"text needs a tokenizer, and the model has none; set model.tokenizer");
        let tokenizer = || self.source.tokenizer.as_ref().ok_or_else(missing);
        let tokens = match prompt {
            Prompt::Tokens(tokens) => Ok(tokens.clone()),
            Prompt::Text(text) => tokenizer()?.encode(text, Start::Document),
            Prompt::Chat(messages) => {
                let message = |(role, content): &(String, String)| {
                    Value::from_pairs([("role", role.as_str()), ("content", content.as_str())])
                };
                let (messages, template) =
                    (Vec::from_iter(messages.iter().map(message)), tokenizer()?.template());
                let text = template.and_then(|it| it.render(&messages, None, true));
                tokenizer()?.encode(&text.map_err(|problem| refuse(&problem))?, Start::Chat)
            }
        };
        let tokens = tokens.map_err(|problem| refuse(&problem))?;
        crate::ops::check_ids(tokens.iter().copied(), self.source.architecture.vocabulary)
            .map_err(|it| refuse(&it))?;
        if !(1..=MAX_PROMPT_TOKENS).contains(&tokens.len()) {
            return Err(refuse(&format!(
                "it has {} tokens, and needs from 1 to {MAX_PROMPT_TOKENS}",
                tokens.len()
            )));
        }
        if let Some(positions) = self.source.positions().filter(|&it| it < tokens.len()) {
            tracing::warn!(
                "the prompt has more tokens than the model's max_position_embeddings of {positions}"
            );
        }
        Ok(tokens)
    }

    fn continue_from(
        &mut self,
        prompt_tokens: Vec<u32>,
        sampling: &Sampling,
        mut show: impl FnMut(&str) -> ControlFlow<()>,
    ) -> Result<Generation> {
        let Self { world, mesh, source, model, ends, caches, cached } = self;
        let is_first = world.rank() == 0;
        let tokenizer = source.tokenizer.as_ref().filter(|_| is_first);
        let mut decoder = tokenizer.map(|it| it.decoder(&prompt_tokens)).transpose()?;
        let (mut all, mut made) =
            (prompt_tokens.clone(), Generation { prompt_tokens, ..Generation::default() });
        let mut goes_on = sampling.max_new_tokens > 0;
        let known = cached.iter().zip(&all[..all.len() - 1]).take_while(|(a, b)| a == b).count();
        cached.truncate(known);
        while from_first(world, goes_on.into())? == 1 {
            let mut own = Vec::new();
            for chunk in all[cached.len()..].chunks(PROMPT_CHUNK) {
                own = model.next_logits(chunk, cached.len(), caches)?;
                cached.extend(chunk);
            }
            model.params.store().confirm_passes()?;
            let logits = gather_logits(mesh, own, source.architecture.vocabulary)?;
            if !logits.iter().all(|logit| logit.is_finite()) {
                return Err(Error::model(
                    source.folder.clone().unwrap_or_default(),
                    "its logits are not finite",
                ));
            }
            let token =
                from_first(world, if is_first { sampling.choose(&logits, all.len()) } else { 0 })?;
            all.push(token);
            made.tokens.push(token);
            made.is_finished = ends.contains(&token);
            let (is_last, mut text) =
                (made.is_finished || made.tokens.len() >= sampling.max_new_tokens, String::new());
            if let Some(decoder) = &mut decoder {
                if !made.is_finished {
                    text = decoder.step(token)?;
                }
                if is_last {
                    text += &decoder.flush()?;
                }
            }
            goes_on = (text.is_empty() || show(&text).is_continue()) && !is_last;
            made.text += &text;
        }
        Ok(made)
    }
}

/// The value of rank 0.
fn from_first(world: &Group, own: u32) -> Result<u32> {
    let mut value = [own];
    world.blocking().broadcast(&mut value, 0)?;
    Ok(value[0])
}

/// Gives rank 0 the logits of the whole vocabulary, and the others none.
fn gather_logits(mesh: &Mesh, own: Vec<f32>, vocabulary: usize) -> Result<Vec<f32>> {
    let Some(group) = mesh.tensor() else { return Ok(own) };
    let counts = Vec::from_iter(
        (0..group.size()).map(|rank| crate::mesh::share(vocabulary, group.size(), rank).len()),
    );
    let mut all = vec![0.0; if group.rank() == 0 { vocabulary } else { 0 }];
    group.between_hosts().named("logits").blocking().gather_uneven(&own, &mut all, &counts, 0)?;
    Ok(all)
}

/// The tokens at which an export of the model would stop.
fn ends(source: &Source) -> Vec<u32> {
    let ids = export::generation_keys(source).0.remove("eos_token_id").unwrap_or_default();
    let all = ids.as_array().map_or(std::slice::from_ref(&ids), Vec::as_slice);
    all.iter().filter_map(|id| id.as_u64()?.try_into().ok()).collect()
}

impl fmt::Debug for Generator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Generator").field("mesh", &self.mesh).finish_non_exhaustive()
    }
}
