//! Captures `tracing` output.

use std::io::{self, Write};

use tracing::level_filters::LevelFilter;
use tracing_subscriber::fmt::format::FmtSpan;

use super::EventLog;

impl Write for EventLog<String> {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.push(String::from_utf8_lossy(line).into());
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl EventLog<String> {
    /// Returns the number of lines that contain all of `parts`.
    pub fn count_matching(&self, parts: &[&str]) -> usize {
        self.get().iter().filter(|line| parts.iter().all(|part| line.contains(part))).count()
    }
}

/// Installs the global subscriber, so call it inside `run_in_subprocess`.
pub fn capture_logs(level: LevelFilter) -> EventLog<String> {
    let lines = EventLog::new();
    let writer = lines.clone();
    let format = tracing_subscriber::fmt().with_ansi(false).with_span_events(FmtSpan::FULL);
    format.with_max_level(level).with_writer(move || writer.clone()).init();
    lines
}
