//! The service's HTTP side.

use actix_web::error::ErrorServiceUnavailable as unavailable;
use actix_web::web::{self, Data, Json, Path, ServiceConfig};
use actix_web::{HttpResponse, Result};
use rankwise::{Error, Stats};
use serde_json::{Value, json};

use crate::cluster::Cluster;

pub(crate) fn add(service: &mut ServiceConfig) {
    service
        .route("/count/{word}", web::get().to(count))
        .route("/health", web::get().to(health))
        .route("/metrics", web::get().to(metrics));
}

async fn count(cluster: Data<Cluster>, word: Path<String>) -> Result<Json<Value>> {
    let count = cluster.count(&word).await.map_err(unavailable)?;
    Ok(Json(json!({"word": *word, "count": count})))
}

async fn health(cluster: Data<Cluster>) -> Result<Json<Value>> {
    let ranks =
        cluster.members().ok_or_else(|| unavailable("this process has no working group"))?;
    Ok(Json(json!({"leader": ranks[0], "ranks": ranks})))
}

async fn metrics(cluster: Data<Cluster>) -> Result<HttpResponse> {
    let session = cluster.session().ok_or(Error::Closed).map_err(unavailable)?;
    let stats = session.all_stats().await.map_err(unavailable)?;
    Ok(HttpResponse::Ok().content_type(Stats::PROMETHEUS_CONTENT_TYPE).body(stats.to_prometheus()))
}
