//! Serves SmolLM2-135M-Instruct, with its weights and its key/value cache divided among the ranks.
//!
//! Each line of standard input is a question, and gets one JSON object. A sequencer gives all ranks
//! the questions in one order, so any number of handlers could submit them.
//!
//! `echo "What is gravity?" | cargo run --release --example serve -- [RANKS [TOKENS]]`

mod model;

use std::path::Path;

use candle_core::{DType, Device};
use model::Llama;
use rankwise::nn::parallel::Shards;
use rankwise::{Config, Mesh, Sequencer, Session, Submitter};
use tokenizers::Tokenizer;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;
type Questions = Submitter<Vec<u32>, candle_core::Result<(Vec<u32>, usize)>>;

const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
/// What the model's chat template puts first.
const SYSTEM: &str = "You are a helpful AI assistant named SmolLM, trained by Hugging Face";
const MAX_QUESTION_TOKENS: usize = 1024;

fn main() -> Result<()> {
    let argument =
        |place, default| std::env::args().nth(place).map_or(Ok(default), |it| it.parse());
    let (mut config, limit) = (Config::with_ranks(argument(1, 3)?), argument(2, 64)?);
    config.tensor_parallel.tp_size = config.cluster.world_size;
    let folder = rankwise::train::download(MODEL)?;
    rankwise::run(&config, |session| serve(&session, &config, &folder, limit)).map(drop)
}

fn serve(session: &Session, config: &Config, folder: &Path, limit: usize) -> Result<()> {
    let shards = Shards::open(&Mesh::new(session, config)?, folder, DType::F32, &Device::Cpu)?;
    let model =
        Llama::new(&serde_json::from_slice(&std::fs::read(folder.join("config.json"))?)?, &shards)?;
    let (questions, sequencer) = Sequencer::new(session.world(), 0);
    let tokenizer = folder.join("tokenizer.json");
    // The ranks stop serving when rank 0 drops its handle for questions.
    let client =
        (session.rank() == 0).then(|| std::thread::spawn(move || ask(&tokenizer, &questions)));
    sequencer.serve_blocking(|prompt| model.generate(prompt, limit))?;
    client.map_or(Ok(()), |client| client.join().map_err(|_| "the client has panicked")?)
}

fn ask(tokenizer: &Path, questions: &Questions) -> Result<()> {
    let mut tokenizer = Tokenizer::from_file(tokenizer)?;
    // As `transformers` 5 splits words for this model.
    tokenizer.with_pre_tokenizer(Some(ByteLevel::default().add_prefix_space(false)));
    for question in std::io::stdin().lines() {
        let turns = [("system", SYSTEM), ("user", &question?)];
        let turns = turns.map(|(role, text)| format!("<|im_start|>{role}\n{text}<|im_end|>\n"));
        let prompt = tokenizer.encode(turns.concat() + "<|im_start|>assistant\n", false)?;
        if prompt.len() > MAX_QUESTION_TOKENS {
            println!("{}", serde_json::json!({"error": "the question is too long"}));
            continue;
        }
        let (tokens, cache_bytes) = questions.submit(prompt.get_ids().to_vec()).wait()??;
        let text = tokenizer.decode(&tokens, true)?;
        println!(
            "{}",
            serde_json::json!({"text": text, "tokens": tokens, "cache_bytes": cache_bytes})
        );
    }
    Ok(())
}
