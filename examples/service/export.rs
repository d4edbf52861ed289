//! The `items` table as gzip-compressed JSON lines.

use std::io::{self, Write};
use std::mem;

use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::json;

use crate::database::Database;

const PAGE_BYTES: usize = 64 << 10;

/// A blocking iterator over compressed chunks.
///
/// Each chunk is its own query, so a stalled client holds no connection and no database lock. The
/// export is therefore not a snapshot.
pub struct Export {
    database: Database,
    next_id: i64,
    max_id: i64,
    /// `None` after the last chunk or an error.
    encoder: Option<GzEncoder<Vec<u8>>>,
}

impl Export {
    /// Blocks. Rows that are appended later are excluded, so that the export ends.
    pub fn start(database: Database) -> rusqlite::Result<Self> {
        let encoder = Some(GzEncoder::new(Vec::new(), Compression::fast()));
        Ok(Self { next_id: i64::MIN, max_id: database.get_max_id()?, database, encoder })
    }

    fn compress_page(&mut self, mut encoder: GzEncoder<Vec<u8>>) -> io::Result<Vec<u8>> {
        let page = self.database.read_page(self.next_id..=self.max_id, PAGE_BYTES);
        let items = page.map_err(io::Error::other)?;
        for (id, name) in &items {
            encoder.write_all(format!("{}\n", json!({ "id": id, "name": name })).as_bytes())?;
        }
        match items.last() {
            Some(&(last_id, _)) if last_id < self.max_id => {
                self.next_id = last_id + 1;
                Ok(mem::take(self.encoder.insert(encoder).get_mut()))
            }
            _ => encoder.finish(),
        }
    }
}

impl Iterator for Export {
    type Item = io::Result<Vec<u8>>;

    fn next(&mut self) -> Option<Self::Item> {
        self.encoder.take().map(|encoder| self.compress_page(encoder))
    }
}
