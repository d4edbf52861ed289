//! `sha256sum` for every regular file under a directory, in constant memory:
//! `cargo run --release --example checksum -- DIRECTORY`.

use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use clap::Parser;
use futures::TryStreamExt;
use indicatif::{ProgressBar, ProgressStyle};
use offramp::{Cancelled, ThreadPool, current};
use sha2::{Digest, Sha256};
use tokio::io::AsyncWriteExt;
use walkdir::WalkDir;

/// Prints the SHA-256 of every regular file under a directory, as sha256sum does.
#[derive(Parser)]
struct Args {
    directory: PathBuf,
}

/// Returns each file's path, or an error message. `next` blocks, so it must run on a pool.
fn walk_files(directory: &Path) -> impl Iterator<Item = Result<PathBuf, String>> + Send + use<> {
    let entries = WalkDir::new(directory).into_iter().take_while(|_| !current::is_cancelled());
    entries.filter_map(|entry| match entry {
        Ok(entry) => entry.file_type().is_file().then(|| Ok(entry.into_path())),
        // walkdir's own message omits the cause.
        Err(error) => Some(Err(match (error.path(), error.io_error()) {
            (Some(path), Some(cause)) => format!("{path:?}: {cause}"),
            (None, Some(cause)) => cause.to_string(),
            (_, None) => error.to_string(),
        })),
    })
}

fn hash_file(path: &Path) -> io::Result<String> {
    let (mut file, mut hasher, mut buffer) = (File::open(path)?, Sha256::new(), [0; 64 << 10]);
    while !current::is_cancelled() {
        match file.read(&mut buffer)? {
            0 => return Ok(hex::encode(hasher.finalize())),
            byte_count => hasher.update(&buffer[..byte_count]),
        }
    }
    Err(Cancelled.into())
}

/// Returns a file's line of output, or an error message.
fn compute_line(path: &Path) -> Result<Vec<u8>, String> {
    let digest = hash_file(path).map_err(|error| format!("{path:?}: {error}"))?;
    // sha256sum escapes these three bytes, and then prefixes the line with a backslash.
    let name = path.as_os_str().as_encoded_bytes();
    let escape_byte = |byte| match byte {
        &b'\\' => br"\\",
        &b'\n' => br"\n",
        &b'\r' => br"\r",
        other => std::slice::from_ref(other),
    };
    let escaped_name: Vec<u8> = name.iter().flat_map(escape_byte).copied().collect();
    let prefix: &[u8] = if escaped_name == name { b"" } else { b"\\" };
    Ok([prefix, digest.as_bytes(), b"  ", &escaped_name, b"\n"].concat())
}

/// Dropping the future cancels the walk and the files in flight.
async fn print_checksums(
    directory: &Path,
    cpu_pool: &ThreadPool,
    io_pool: &ThreadPool,
    progress: &ProgressBar,
) -> io::Result<ExitCode> {
    let (total, files) = (progress.clone(), walk_files(directory));
    let _count_task =
        io_pool.submit(move || files.for_each(|_| total.inc_length(1))).abort_on_drop();

    let paths = io_pool.stream(walk_files(directory));
    let mut lines = cpu_pool
        .map(paths, |path| compute_line(&path.map_err(|error| error.to_string())??))
        .window(64);
    // A full pipe blocks a worker instead of this thread, which must still handle Ctrl-C.
    let mut output = io_pool.writer(io::stdout());
    let mut exit_code = ExitCode::SUCCESS;
    while let Some(line) = lines.try_next().await? {
        match line {
            Ok(line) => output.write_all(&line).await?,
            Err(message) => {
                progress.suspend(|| eprintln!("checksum: {message}"));
                exit_code = ExitCode::FAILURE;
            }
        }
        progress.inc(1);
    }
    output.flush().await?;
    Ok(exit_code)
}

#[tokio::main]
async fn main() -> Result<ExitCode, Box<dyn std::error::Error>> {
    let Args { directory } = Args::parse();
    let signal = offramp::shutdown_signal()?;
    let (cpu_pool, io_pool) = (ThreadPool::cpu(), ThreadPool::io());

    // On a terminal the bar would overwrite the output.
    let progress =
        if io::stdout().is_terminal() { ProgressBar::hidden() } else { ProgressBar::new(0) };
    let template = "{wide_bar} {human_pos}/{human_len} files, {eta} left";
    progress.set_style(ProgressStyle::with_template(template)?);

    let result = tokio::select! {
        biased;
        () = signal => None,
        result = print_checksums(&directory, &cpu_pool, &io_pool, &progress) => Some(result),
    };
    let file_count = progress.position();
    progress.finish_and_clear();
    let grace = Duration::from_secs(1);
    tokio::join!(cpu_pool.shutdown_timeout(grace), io_pool.shutdown_timeout(grace));
    Ok(match result {
        Some(Ok(exit_code)) => exit_code,
        Some(Err(error)) => {
            eprintln!("checksum: {error}");
            ExitCode::FAILURE
        }
        None => {
            eprintln!("checksum: interrupted after {file_count} files");
            ExitCode::from(130)
        }
    })
}
