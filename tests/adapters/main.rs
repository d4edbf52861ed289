//! `ThreadPool::stream`, `reader` and `writer`.

#[path = "../common/mod.rs"]
mod common;
mod lifecycle;
mod memory;
mod mock;
mod model;
mod peers;
mod reader;
mod scheduling;
mod stream;
mod writer;
