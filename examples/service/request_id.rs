//! A request id in a task-local, which pool tasks can read too.

use std::sync::atomic::{AtomicU64, Ordering};

use axum::extract::Request;
use axum::middleware::Next;
use axum::response::Response;
use offramp::Builder;

tokio::task_local!(static REQUEST_ID: u64);

/// Middleware that numbers each request, and returns the number as `X-Request-Id`.
pub async fn assign_request_id(request: Request, next: Next) -> Response {
    static NEXT_ID: AtomicU64 = AtomicU64::new(1);
    let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
    let mut response = REQUEST_ID.scope(id, next.run(request)).await;
    response.headers_mut().insert("x-request-id", id.into());
    response
}

pub fn get_request_id() -> Option<u64> {
    REQUEST_ID.try_get().ok()
}

pub fn propagate_request_id(builder: Builder) -> Builder {
    builder.propagate_context(get_request_id, |id, run| match id {
        Some(id) => REQUEST_ID.sync_scope(id, run),
        None => run(),
    })
}
