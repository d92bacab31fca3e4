//! Ranks embedded in a multi-thread tokio service.
//!
//! Each rank holds a shard of some documents. The service answers "how often does this word
//! occur?" for clients that ask at the same time, and a sequencer puts their requests in one order.
//!
//! `cargo run --example tokio_service`

use rankwise::{Config, Group, ReduceOp, Sequencer, Session, Submitter};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;
type Requests = Submitter<String, rankwise::Result<u64>>;

const SETTINGS: &str = r#"
listen = "127.0.0.1:0"

[rankwise.cluster]
world_size = 3
timeout = "30s"
"#;

const DOCUMENTS: [&str; 4] = [
    "every rank adds its part",
    "a rank may wait",
    "the sum reaches every rank",
    "no call may hang",
];

/// The service's own settings, with rankwise's as one table of them.
#[derive(serde::Deserialize)]
struct Settings {
    listen: String,
    rankwise: Config,
}

#[tokio::main]
async fn main() -> Result<()> {
    let settings: Settings = toml::from_str(SETTINGS)?;
    let sessions = Session::start_all(&settings.rankwise)?;
    let mut tasks = JoinSet::new();
    for session in &sessions {
        let world = session.world().clone();
        let (requests, sequencer) = Sequencer::new(&world, 0);
        tasks.spawn(async move { Ok(sequencer.serve(|word| count(&world, word)).await?) });
        if session.rank() == 0 {
            tasks.spawn(serve_some_clients(TcpListener::bind(&settings.listen).await?, requests));
        }
    }
    // The ranks stop serving when the last handle for requests is dropped.
    tasks.join_all().await.into_iter().collect::<Result<()>>()?;
    for session in &sessions {
        session.shutdown().await?;
    }
    Ok(())
}

/// Runs on every rank, for every request.
async fn count(world: &Group, word: String) -> rankwise::Result<u64> {
    let shard = DOCUMENTS.iter().skip(world.rank()).step_by(world.size());
    let own = shard.flat_map(|text| text.split(' ')).filter(|&found| found == word).count();
    Ok(world.all_reduce(vec![own as u64], ReduceOp::Sum).await?[0])
}

/// A real service would accept connections for ever. This one brings its own clients.
async fn serve_some_clients(listener: TcpListener, requests: Requests) -> Result<()> {
    let mut tasks = JoinSet::new();
    for word in ["rank", "every", "may", "zebra"] {
        tasks.spawn(ask(listener.local_addr()?, word));
        tasks.spawn(answer(listener.accept().await?.0, requests.clone()));
    }
    tasks.join_all().await.into_iter().collect()
}

async fn answer(mut stream: TcpStream, requests: Requests) -> Result<()> {
    let mut word = String::new();
    BufReader::new(&mut stream).take(100).read_line(&mut word).await?;
    let count = requests.submit(word.trim().to_owned()).await??;
    Ok(stream.write_all(count.to_string().as_bytes()).await?)
}

async fn ask(address: std::net::SocketAddr, word: &str) -> Result<()> {
    let (mut stream, mut count) = (TcpStream::connect(address).await?, String::new());
    stream.write_all(format!("{word}\n").as_bytes()).await?;
    stream.read_to_string(&mut count).await?;
    println!("{word}: {count}");
    Ok(())
}
