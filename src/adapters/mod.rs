//! Async adapters for iterators, readers and writers.
//!
//! Each adapter is a [`Protocol`](driver::Protocol): a buffer, and the choice of the next blocking
//! call. A [`Driver`](driver::Driver) shares it between the async side and at most one pool task.

mod driver;
mod io_error;
mod read_state;
mod reader;
mod ring_buffer;
mod seek;
mod stream;
mod stream_state;
mod time_slice;
mod write_state;
mod writer;

pub use reader::BlockingReader;
pub use stream::BlockingStream;
pub use writer::BlockingWriter;
