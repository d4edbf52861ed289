//! Error responses.

use std::fmt::Display;
use std::io;

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};

pub struct HttpError {
    status: StatusCode,
    message: String,
}

impl HttpError {
    pub fn new(status: StatusCode, message: impl Display) -> Self {
        Self { status, message: message.to_string() }
    }

    pub fn internal(error: impl Display) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, error)
    }
}

/// A task that was rejected, shed or expired never started, so its request is safe to retry.
impl From<offramp::Error> for HttpError {
    fn from(error: offramp::Error) -> Self {
        if error.is_panic() {
            Self::internal(error)
        } else {
            Self::new(StatusCode::SERVICE_UNAVAILABLE, error)
        }
    }
}

impl From<io::Error> for HttpError {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::NotFound | io::ErrorKind::NotADirectory => {
                Self::new(StatusCode::NOT_FOUND, error)
            }
            io::ErrorKind::InvalidInput | io::ErrorKind::InvalidFilename => {
                Self::new(StatusCode::BAD_REQUEST, error)
            }
            io::ErrorKind::StorageFull => Self::new(StatusCode::INSUFFICIENT_STORAGE, error),
            _ => Self::internal(error),
        }
    }
}

impl From<rusqlite::Error> for HttpError {
    fn from(error: rusqlite::Error) -> Self {
        Self::internal(error)
    }
}

impl IntoResponse for HttpError {
    fn into_response(self) -> Response {
        (self.status, self.message).into_response()
    }
}
