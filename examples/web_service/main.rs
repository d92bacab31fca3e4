//! A sharded search index behind actix-web, whose processes can fail, join and leave while it serves.
//!
//! `/search/{word}` lists the documents that have a word, `/health` names the members, and `/metrics` has all their
//! stats for Prometheus. A POST to `/leave` has a process leave and end.
//!
//! ```sh
//! export RANKWISE_CLUSTER__TOKEN=a-long-secret
//! cargo build --example web_service
//! for rank in 0 1 2; do
//!     target/debug/examples/web_service 127.0.0.1:808$rank cluster.rank=$rank cluster.listen=127.0.0.1:2960$rank &
//! done
//! curl localhost:8081/search/rank
//! kill -KILL %1
//! target/debug/examples/web_service 127.0.0.1:8083 cluster.join=127.0.0.1:29601 &
//! ```

mod index;
mod routes;
#[cfg(test)]
mod tests;

use actix_web::{App, HttpServer, rt};
use rankwise::Session;
use rankwise::config::Loader;

const SETTINGS: &str = include_str!("service.toml");

#[actix_web::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let mut arguments = std::env::args().skip(1);
    let listen = arguments.next().ok_or("usage: web_service HOST:PORT [KEY=VALUE]...")?;
    let loader = Loader::new().text(SETTINGS)?.environment()?;
    let config = arguments.try_fold(loader, |loader, it| loader.set(&it))?.load()?;

    let session = Session::start_async(&config).await?;
    let (service, serving) = index::start(&session)?;
    let dialed_at = service.membership.address().unwrap_or_default();
    let app = move || App::new().configure(routes::of(service.clone()));
    let server = HttpServer::new(app).workers(2).shutdown_timeout(1).bind(listen)?;
    println!(
        "rank {} is dialed at {dialed_at} and serves http://{}",
        session.rank(),
        server.addrs()[0]
    );
    let server = server.run();
    let handle = server.handle();
    rt::spawn(server);

    let served = serving.await;
    handle.stop(true).await;
    session.shutdown().await?;
    Ok(served?)
}
