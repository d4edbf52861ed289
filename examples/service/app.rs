//! The pools and limits that the handlers share.

use std::error::Error;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use axum::http::StatusCode;
use offramp::{Builder, Config, KeyedPool, ThreadPool, ThreadPriority};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::database::Database;
use crate::error::HttpError;
use crate::request_id;
use crate::settings::{self, Args};
use crate::tenant::Tenant;

/// Streams, readers and writers wait for capacity under every policy, and each has a buffer, so the
/// pool does not bound them.
const MAX_TRANSFERS: usize = 32;
const SLOW_TASK_THRESHOLD: Duration = Duration::from_millis(500);

pub type AppState = axum::extract::State<Arc<App>>;

pub struct App {
    pub cpu: ThreadPool,
    pub io: ThreadPool,
    pub cpu_by_tenant: KeyedPool<Tenant>,
    pub io_by_tenant: KeyedPool<Tenant>,
    pub database: Database,
    pub files_directory: PathBuf,
    pub uploads_directory: PathBuf,
    pub client_timeout: Duration,
    transfer_permits: Arc<Semaphore>,
}

impl App {
    pub fn new(args: &Args) -> Result<Self, Box<dyn Error>> {
        let (cpu_config, io_config) = settings::load_configs(args.config.as_deref())?;
        // At a low priority, hashing on every core does not delay the async threads.
        let cpu = create_builder("cpu", cpu_config).thread_priority(ThreadPriority::Low).build()?;
        let io = create_builder("io", io_config).build()?;
        Ok(Self {
            cpu_by_tenant: limit_tenants(&cpu),
            io_by_tenant: limit_tenants(&io),
            cpu,
            io,
            database: Database::open(args.database.clone())?,
            files_directory: args.files.clone(),
            uploads_directory: args.uploads.clone(),
            client_timeout: Duration::from_secs(args.client_timeout_seconds.into()),
            transfer_permits: Arc::new(Semaphore::new(MAX_TRANSFERS)),
        })
    }

    /// The permit must live as long as the request body or response body.
    pub fn acquire_transfer_permit(&self) -> Result<OwnedSemaphorePermit, HttpError> {
        self.transfer_permits.clone().try_acquire_owned().map_err(|_| {
            let message = format!("the limit of {MAX_TRANSFERS} concurrent transfers is reached");
            HttpError::new(StatusCode::SERVICE_UNAVAILABLE, message)
        })
    }

    pub fn count_transfers(&self) -> usize {
        MAX_TRANSFERS - self.transfer_permits.available_permits()
    }
}

fn create_builder(name: &str, config: Config) -> Builder {
    request_id::propagate_request_id(Builder::from(config).name(name)).on_slow_task(
        SLOW_TASK_THRESHOLD,
        |task, run_time| {
            tracing::warn!(%task, ?run_time, "slow task");
        },
    )
}

/// Allows each tenant half of the threads, and a backlog of 32 tasks for each of those.
fn limit_tenants(pool: &ThreadPool) -> KeyedPool<Tenant> {
    let max_concurrency = pool.config().max_threads.div_ceil(2);
    pool.keyed(max_concurrency).max_pending(32 * max_concurrency)
}
