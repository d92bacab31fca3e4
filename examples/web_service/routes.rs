//! The service's HTTP side.

use actix_web::error::ErrorServiceUnavailable as unavailable;
use actix_web::web::{self, Data, Json, Path, ServiceConfig};
use actix_web::{HttpResponse, Result};
use rankwise::Stats;

use crate::index::Service;

pub(crate) fn of(service: Service) -> impl FnOnce(&mut ServiceConfig) {
    |app| {
        app.app_data(Data::new(service))
            .route("/search/{word}", web::get().to(search))
            .route("/health", web::get().to(health))
            .route("/metrics", web::get().to(metrics))
            .route("/leave", web::post().to(leave));
    }
}

async fn search(service: Data<Service>, word: Path<String>) -> Result<Json<Vec<usize>>> {
    service.search(&word).await.map(Json).map_err(unavailable)
}

async fn health(service: Data<Service>) -> Result<Json<Vec<usize>>> {
    service.membership.members().map(Json).ok_or_else(|| unavailable("this rank is no member"))
}

async fn metrics(service: Data<Service>) -> Result<HttpResponse> {
    let stats = service.session.all_stats().await.map_err(unavailable)?;
    Ok(HttpResponse::Ok().content_type(Stats::PROMETHEUS_CONTENT_TYPE).body(stats.to_prometheus()))
}

async fn leave(service: Data<Service>) -> Result<&'static str> {
    service.membership.leave().await.map(|()| "left").map_err(unavailable)
}
