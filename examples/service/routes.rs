//! The router, and the handlers that run one task.
//!
//! Each uses `abort_on_drop`, which cancels the task if the client disconnects or times out.

use std::sync::Arc;
use std::time::Duration;

use argon2::{Argon2, PasswordHasher};
use axum::extract::{DefaultBodyLimit, Path};
use axum::http::StatusCode;
use axum::routing::{get, post, put};
use axum::{Router, middleware};

use crate::app::{App, AppState};
use crate::error::HttpError;
use crate::request_id::{assign_request_id, get_request_id};
use crate::tenant::Tenant;
use crate::{monitoring, transfers};

const QUERY_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_PASSWORD_BYTES: usize = 1024;

pub fn create_router(app: Arc<App>) -> Router {
    Router::new()
        .route("/hash", post(hash_password).layer(DefaultBodyLimit::max(MAX_PASSWORD_BYTES)))
        .route("/items/{id}", get(get_item))
        .route("/count/{limit}", get(count_to))
        .route("/export", get(transfers::export_items))
        .route("/files/{*path}", get(transfers::download_file))
        .route("/uploads/{name}", put(transfers::upload_file))
        .route("/health", get(monitoring::check_health))
        .route("/stats", get(monitoring::get_stats))
        .layer(middleware::from_fn(assign_request_id))
        .with_state(app)
}

async fn hash_password(
    app: AppState,
    tenant: Tenant,
    password: String,
) -> Result<String, HttpError> {
    let task = app.cpu_by_tenant.task(tenant).name("hash").submit(move || {
        Argon2::default().hash_password(password.as_bytes()).map(|hash| hash.to_string())
    });
    task.abort_on_drop().await?.map_err(HttpError::internal)
}

async fn get_item(app: AppState, tenant: Tenant, Path(id): Path<i64>) -> Result<String, HttpError> {
    let database = app.database.clone();
    let task = app.io_by_tenant.submit(tenant, move || {
        tracing::info!(request_id = get_request_id(), id, "reading an item");
        database.get_item_name(id)
    });
    let name = task.abort_on_drop().await??;
    name.ok_or_else(|| HttpError::new(StatusCode::NOT_FOUND, format!("no item has id {id}")))
}

async fn count_to(
    app: AppState,
    tenant: Tenant,
    Path(limit): Path<i64>,
) -> Result<String, HttpError> {
    let database = app.database.clone();
    let task = app.io_by_tenant.task(tenant).name("count").submit(move || database.count_to(limit));
    let result = tokio::time::timeout(QUERY_TIMEOUT, task.abort_on_drop()).await.map_err(|_| {
        HttpError::new(StatusCode::GATEWAY_TIMEOUT, format!("the query exceeded {QUERY_TIMEOUT:?}"))
    })?;
    Ok(result??.to_string())
}
