//! The tenant of a request.

use axum::extract::FromRequestParts;
use axum::http::{StatusCode, request::Parts};

use crate::error::HttpError;

const MAX_TENANT_BYTES: usize = 64;

/// The `X-Tenant` header. Requests without it share one tenant.
///
/// An authenticating proxy must set it: a client that chooses its tenant can bypass the limit.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Tenant(Box<[u8]>);

impl<S: Sync> FromRequestParts<S> for Tenant {
    type Rejection = HttpError;

    async fn from_request_parts(parts: &mut Parts, _state: &S) -> Result<Self, HttpError> {
        let name = parts.headers.get("x-tenant").map_or(&[][..], |value| value.as_bytes());
        if name.len() > MAX_TENANT_BYTES {
            let message = format!("X-Tenant is longer than {MAX_TENANT_BYTES} bytes");
            return Err(HttpError::new(StatusCode::BAD_REQUEST, message));
        }
        Ok(Self(name.into()))
    }
}
