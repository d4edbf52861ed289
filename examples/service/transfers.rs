//! Handlers that stream a body. None holds a thread while its client is slow.
//!
//! Each starts with an ordinary task, so that an overload is a 503 before any header is sent.

use std::fs::{self, File};
use std::io;
use std::path::{Component, PathBuf};

use axum::body::{Body, Bytes};
use axum::extract::Path;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use futures::{Stream, TryStreamExt, future};
use offramp::Rejection;
use tempfile::NamedTempFile;
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::sync::OwnedSemaphorePermit;
use tokio_util::io::ReaderStream;

use crate::app::AppState;
use crate::error::HttpError;
use crate::export::Export;
use crate::request_id::get_request_id;
use crate::tenant::Tenant;

const MAX_UPLOAD_BYTES: usize = 16 << 20;
const MAX_UPLOAD_COUNT: usize = 100;
const MAX_NAME_BYTES: usize = 100;

/// The body owns `permit`. An error in `chunks` aborts the connection before the final HTTP chunk,
/// so the client cannot mistake it for the end of the data.
fn create_body<T: Into<Bytes> + 'static>(
    chunks: impl Stream<Item = io::Result<T>> + Send + 'static,
    permit: OwnedSemaphorePermit,
) -> Body {
    let request_id = get_request_id();
    Body::from_stream(chunks.inspect_err(move |error| {
        let _captured = &permit;
        tracing::error!(request_id, %error, "response aborted");
    }))
}

pub async fn export_items(app: AppState, tenant: Tenant) -> Result<impl IntoResponse, HttpError> {
    let (permit, database) = (app.acquire_transfer_permit()?, app.database.clone());
    let task = app.io_by_tenant.submit(tenant, || Export::start(database));
    let export = task.abort_on_drop().await??;
    // The outer error is the pool's, and the inner one the database's.
    let chunks = app.io.stream(export).capacity(8).err_into().and_then(future::ready);
    let headers = [
        (header::CONTENT_TYPE, "application/gzip"),
        (header::CONTENT_DISPOSITION, "attachment; filename=items.jsonl.gz"),
    ];
    Ok((headers, create_body(chunks, permit)))
}

pub async fn download_file(
    app: AppState,
    tenant: Tenant,
    Path(path): Path<PathBuf>,
) -> Result<Body, HttpError> {
    if !path.components().all(|component| matches!(component, Component::Normal(_))) {
        let message = "the path must stay inside the served directory";
        return Err(HttpError::new(StatusCode::BAD_REQUEST, message));
    }
    let (permit, path) = (app.acquire_transfer_permit()?, app.files_directory.join(path));
    let task = app.io_by_tenant.submit(tenant, || open_regular_file(path));
    let reader = app.io.reader(task.abort_on_drop().await??);
    Ok(create_body(ReaderStream::with_capacity(reader, 64 << 10), permit))
}

/// Checks the file type first, because opening a FIFO can block indefinitely.
fn open_regular_file(path: PathBuf) -> io::Result<File> {
    if !fs::metadata(&path)?.is_file() {
        return Err(io::Error::new(io::ErrorKind::NotFound, "not a regular file"));
    }
    File::open(path)
}

/// Writes to a temporary file and then renames it, so that a failed upload leaves nothing.
pub async fn upload_file(
    app: AppState,
    tenant: Tenant,
    Path(name): Path<String>,
    body: Body,
) -> Result<StatusCode, HttpError> {
    validate_name(&name)?;
    let (permit, directory) = (app.acquire_transfer_permit()?, app.uploads_directory.clone());
    let path = directory.join(&name);
    let task = app.io_by_tenant.submit(tenant, || create_temporary_file(directory));
    let mut writer = app.io.writer(task.abort_on_drop().await??);

    let timeout = app.client_timeout;
    tokio::time::timeout(timeout, copy_body(body, &mut writer)).await.map_err(|_| {
        HttpError::new(StatusCode::REQUEST_TIMEOUT, format!("the upload exceeded {timeout:?}"))
    })??;
    // A write only fills a buffer. This reports whether the bytes reached the file.
    let file = writer.into_inner().await?;

    let persist = move || -> io::Result<()> {
        let _permit = permit;
        file.as_file().sync_all()?;
        file.persist(path)?;
        tracing::info!(request_id = get_request_id(), name, "stored an upload");
        Ok(())
    };
    // A full queue should not waste a complete upload.
    app.io.task().rejection(Rejection::Wait).submit(persist).await??;
    Ok(StatusCode::CREATED)
}

/// Excludes separators, `..` and the names of temporary files.
fn validate_name(name: &str) -> Result<(), HttpError> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    if name.len() <= MAX_NAME_BYTES && !name.starts_with('.') && name.bytes().all(is_allowed) {
        return Ok(());
    }
    let message = format!(
        "a name has at most {MAX_NAME_BYTES} ASCII letters, digits, '.', '_' and '-', and no leading '.'"
    );
    Err(HttpError::new(StatusCode::BAD_REQUEST, message))
}

fn create_temporary_file(directory: PathBuf) -> io::Result<NamedTempFile> {
    fs::create_dir_all(&directory)?;
    // Counting after the creation includes concurrent uploads.
    let file = NamedTempFile::new_in(&directory)?;
    if fs::read_dir(&directory)?.nth(MAX_UPLOAD_COUNT).is_some() {
        let message = format!("the limit of {MAX_UPLOAD_COUNT} uploaded files is reached");
        return Err(io::Error::new(io::ErrorKind::StorageFull, message));
    }
    Ok(file)
}

async fn copy_body(body: Body, mut writer: impl AsyncWrite + Unpin) -> Result<(), HttpError> {
    let chunks = body.into_data_stream();
    let mut chunks = chunks.map_err(|error| HttpError::new(StatusCode::BAD_REQUEST, error));
    let mut byte_count = 0;
    while let Some(chunk) = chunks.try_next().await? {
        byte_count += chunk.len();
        if byte_count > MAX_UPLOAD_BYTES {
            let message = format!("the upload is larger than {MAX_UPLOAD_BYTES} bytes");
            return Err(HttpError::new(StatusCode::PAYLOAD_TOO_LARGE, message));
        }
        writer.write_all(&chunk).await?;
    }
    Ok(())
}
