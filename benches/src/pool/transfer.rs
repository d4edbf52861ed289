//! The read and write loops that every adapter runs.

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

/// Returns the byte count.
pub async fn read_to_end(mut reader: impl AsyncRead + Unpin, buffer: &mut [u8]) -> usize {
    let mut byte_count = 0;
    loop {
        match reader.read(buffer).await.unwrap() {
            0 => return byte_count,
            read_count => byte_count += read_count,
        }
    }
}

pub async fn write_chunks(mut writer: impl AsyncWrite + Unpin, chunk: &[u8], chunk_count: usize) {
    for _ in 0..chunk_count {
        writer.write_all(chunk).await.unwrap();
    }
    writer.flush().await.unwrap();
}
