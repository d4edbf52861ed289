//! The implementations that are compared.

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize, Deserialize)]
#[clap(rename_all = "snake_case")]
#[serde(rename_all = "snake_case")]
pub enum Implementation {
    Offramp,
    SpawnBlocking,
    /// `spawn_blocking` with tokio's sharded queue.
    Sharded,
    Blocking,
    Rayon,
    RustyPool,
    Threadpool,
    /// A second multi-thread tokio runtime.
    TokioRuntime,
    /// Has at most 32 threads.
    Forte,
    /// `spawn_blocking` behind a semaphore.
    Semaphore,
    /// `tokio::fs::File`, which calls `spawn_blocking`.
    TokioFs,
    /// `spawn_blocking` that sends items through a bounded channel.
    Channel,
    /// `blocking::Unblock`.
    Unblock,
    /// No pool: tasks run on the async thread. A reference, never the best peer.
    Inline,
}
serde_plain::derive_display_from_serialize!(Implementation);

impl Implementation {
    /// forte comes last, because its timeout depends on the duration of the other samples.
    pub const PEERS: &[Self] = &[
        Self::SpawnBlocking,
        Self::Sharded,
        Self::Blocking,
        Self::Rayon,
        Self::RustyPool,
        Self::Threadpool,
        Self::TokioRuntime,
        Self::Forte,
    ];

    pub fn is_peer(self) -> bool {
        !matches!(self, Self::Offramp | Self::Inline)
    }

    pub fn uses_spawn_blocking(self) -> bool {
        matches!(
            self,
            Self::SpawnBlocking | Self::Sharded | Self::Semaphore | Self::TokioFs | Self::Channel
        )
    }
}
