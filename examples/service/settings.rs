//! The command line, the pools' settings, and their reload on SIGHUP.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use offramp::{Config, Rejection};

/// An example service on offramp.
#[derive(clap::Parser)]
pub struct Args {
    /// A TOML file of pool settings, read again on SIGHUP. Needs the `serde` feature.
    pub config: Option<PathBuf>,
    #[arg(long, default_value = "127.0.0.1:3000")]
    pub listen: SocketAddr,
    /// The directory that /files serves.
    #[arg(long, default_value = "docs")]
    pub files: PathBuf,
    /// The directory that /uploads writes to, created if it is missing.
    #[arg(long, default_value = "target/uploads")]
    pub uploads: PathBuf,
    /// The SQLite file, created if it is missing.
    #[arg(long, default_value = "service.sqlite")]
    pub database: PathBuf,
    /// The timeout of a whole upload, of a health check, and of a pause in reading a response.
    #[arg(long, default_value_t = 60, value_parser = clap::value_parser!(u16).range(1..))]
    pub client_timeout_seconds: u16,
    /// The time from SIGTERM or Ctrl-C to the exit, if requests are unfinished.
    #[arg(long, default_value_t = 10)]
    pub grace_seconds: u16,
}

/// Returns the settings of the CPU pool and the I/O pool: the defaults, updated by the file.
pub fn load_configs(path: Option<&Path>) -> Result<(Config, Config), String> {
    let (mut cpu, mut io) = (Config::cpu(), Config::io());
    for config in [&mut cpu, &mut io] {
        // When the queue is full, an immediate 503 is more useful to the client than a wait.
        config.rejection = Rejection::Abort;
        // This also bounds the pending tasks of all tenants together.
        config.max_waiting = 4096;
    }
    // About the duration of one hash.
    cpu.target_queue_delay = Some(Duration::from_millis(50));
    // Each thread opens a database connection.
    io.max_threads = 64;
    io.queue_timeout = Some(Duration::from_secs(5));
    if let Some(path) = path {
        apply_file(path, &mut cpu, &mut io)?;
    }
    Ok((cpu, io))
}

/// Changes only the fields that the file names. A `Config` would reset the others to their defaults.
#[cfg(feature = "serde")]
fn apply_file(path: &Path, cpu: &mut Config, io: &mut Config) -> Result<(), String> {
    #[derive(Default, serde::Deserialize)]
    #[serde(default, deny_unknown_fields)]
    struct Updates {
        #[serde(alias = "CPU", alias = "Cpu")]
        cpu: offramp::ConfigUpdate,
        #[serde(alias = "IO", alias = "Io")]
        io: offramp::ConfigUpdate,
    }
    let add_path = |error: &dyn std::error::Error| format!("{}: {error}", path.display());
    let text = std::fs::read_to_string(path).map_err(|error| add_path(&error))?;
    let updates: Updates = toml::from_str(&text).map_err(|error| add_path(&error))?;
    updates.cpu.apply(cpu);
    updates.io.apply(io);
    Ok(())
}

#[cfg(not(feature = "serde"))]
fn apply_file(path: &Path, _cpu: &mut Config, _io: &mut Config) -> Result<(), String> {
    Err(format!("{}: a config file needs `--features serde`", path.display()))
}

/// Listens even if `path` is `None`, because an unhandled SIGHUP terminates the process.
#[cfg(unix)]
pub fn reload_on_sighup(
    path: Option<PathBuf>,
    cpu: offramp::ThreadPool,
    io: offramp::ThreadPool,
) -> Result<(), Box<dyn std::error::Error>> {
    use tokio::signal::unix::{SignalKind, signal};

    let mut signals = signal(SignalKind::hangup())?;
    // A separate pool, because the others may be full. As a daemon it cannot delay the exit.
    let reload_pool =
        offramp::Builder::from(Config::single()).name("reload").daemon(true).build()?;
    tokio::spawn(async move {
        while signals.recv().await.is_some() {
            let (path, cpu, io) = (path.clone(), cpu.clone(), io.clone());
            let task = reload_pool.submit(move || reload_pools(path.as_deref(), &cpu, &io));
            match task.await.unwrap_or_else(|error| Err(error.into())) {
                Ok(()) => tracing::info!("applied the new settings"),
                Err(error) => tracing::warn!("kept the old settings: {error}"),
            }
        }
    });
    Ok(())
}

/// After an error, both pools have their previous settings.
#[cfg(unix)]
fn reload_pools(
    path: Option<&Path>,
    cpu: &offramp::ThreadPool,
    io: &offramp::ThreadPool,
) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
    let previous_cpu_config = cpu.config();
    let (mut cpu_config, mut io_config) = (cpu.config(), io.config());
    apply_file(path.ok_or("no config file was given")?, &mut cpu_config, &mut io_config)?;
    cpu.reconfigure(|config| config.clone_from(&cpu_config))?;
    if let Err(error) = io.reconfigure(|config| config.clone_from(&io_config)) {
        cpu.reconfigure(|config| config.clone_from(&previous_cpu_config))?;
        return Err(error.into());
    }
    Ok(())
}
