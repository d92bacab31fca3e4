//! Ranks embedded in an actix-web service that outlives the loss of a rank.
//!
//! Each rank searches a share of some documents, and `/count/{word}` adds up what they find.
//! `/health` names the ranks that serve, and `/metrics` has all their stats for Prometheus.
//!
//! ```sh
//! cargo build --bins --example web_service
//! target/debug/rankwise run -n 3 --keep-going -- target/debug/examples/web_service
//! curl localhost:8080/count/rank
//! ```
//!
//! Kill one and ask again. Without a launcher the ranks are threads.
//! An argument names another settings file.

mod cluster;
mod routes;
#[cfg(test)]
mod tests;

use std::net::SocketAddr;

use actix_web::web::Data;
use actix_web::{App, HttpServer, rt};
use cluster::Cluster;
use rankwise::Session;
use rankwise::config::Loader;

const SETTINGS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/web_service/service.toml");

#[derive(serde::Deserialize)]
struct Settings {
    listen: SocketAddr,
}

#[actix_web::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let path = std::env::args().nth(1).unwrap_or(SETTINGS.to_owned());
    let Settings { mut listen } = toml::from_str(&std::fs::read_to_string(&path)?)?;
    let config = Loader::new().table(&path, "rankwise")?.environment()?.load()?;
    let sessions = Session::start_all(&config)?;
    let first_rank = sessions[0].rank();
    if listen.port() != 0 {
        listen.set_port(u16::try_from(usize::from(listen.port()) + first_rank)?);
    }

    let cluster = Data::new(Cluster::new(&sessions));
    let for_workers = cluster.clone();
    let app = move || App::new().app_data(for_workers.clone()).configure(routes::add);
    let server = HttpServer::new(app).bind(listen)?;
    println!(
        "rank {first_rank} (process {}) serves http://{}",
        std::process::id(),
        server.addrs()[0]
    );
    for session in sessions.clone() {
        let cluster = cluster.clone();
        rt::spawn(async move { cluster.serve(&session).await });
    }
    server.run().await?;

    // To the other processes this is a loss like any other, and they go on.
    for session in &sessions {
        session.abort("its service has stopped");
        session.shutdown().await?;
    }
    Ok(())
}
