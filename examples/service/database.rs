//! A SQLite file, with a connection for each thread that uses it. Every method blocks.

use std::ops::RangeInclusive;
use std::path::PathBuf;

use offramp::{WorkerLocal, current};
use rusqlite::{Connection, Error, OptionalExtension, Result, ffi};

#[derive(Clone)]
pub struct Database(WorkerLocal<Connection, Error>);

impl Database {
    pub fn open(path: PathBuf) -> Result<Self> {
        Connection::open(&path)?.execute_batch(
            "CREATE TABLE IF NOT EXISTS items (id INTEGER PRIMARY KEY, name TEXT NOT NULL);
             WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 1000)
             INSERT OR IGNORE INTO items SELECT i, 'item ' || i FROM n;",
        )?;
        Ok(Self(WorkerLocal::new(move || Connection::open(&path))))
    }

    pub fn get_item_name(&self, id: i64) -> Result<Option<String>> {
        self.0.with(|connection| {
            connection
                .prepare_cached("SELECT name FROM items WHERE id = ?")?
                .query_row([id], |row| row.get(0))
                .optional()
        })?
    }

    /// Returns the highest id, or 0 if the table is empty.
    pub fn get_max_id(&self) -> Result<i64> {
        let query = "SELECT coalesce(max(id), 0) FROM items";
        self.0.with(|connection| connection.query_row(query, [], |row| row.get(0)))?
    }

    /// Returns the first items in `ids`, stopping once they occupy `max_bytes`.
    pub fn read_page(
        &self,
        ids: RangeInclusive<i64>,
        max_bytes: usize,
    ) -> Result<Vec<(i64, String)>> {
        self.0.with(|connection| {
            let mut statement = connection.prepare_cached(
                "SELECT id, name FROM items WHERE id BETWEEN ? AND ? ORDER BY id",
            )?;
            let mut rows = statement.query(ids.into_inner())?;
            let (mut items, mut byte_count) = (Vec::new(), 0);
            while byte_count < max_bytes
                && let Some(row) = rows.next()?
            {
                let item: (i64, String) = row.try_into()?;
                byte_count += size_of_val(&item) + item.1.len();
                items.push(item);
            }
            Ok(items)
        })?
    }

    /// Counts to `limit` in a slow query. Cancelling the task interrupts it.
    pub fn count_to(&self, limit: i64) -> Result<i64> {
        self.0.with(|connection| {
            let interrupt_handle = connection.get_interrupt_handle();
            // SQLite ignores an interrupt while no statement is running, so the callback is
            // registered after the query has returned a first row.
            let mut statement = connection.prepare_cached(
                "WITH RECURSIVE n(i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM n WHERE i < ?)
                 SELECT 0 UNION ALL SELECT max(i) FROM n",
            )?;
            let mut rows = statement.query([limit])?;
            rows.next()?;
            let _guard = current::on_cancel(move || interrupt_handle.interrupt())
                .map_err(|_| Error::SqliteFailure(ffi::Error::new(ffi::SQLITE_INTERRUPT), None))?;
            rows.next()?.ok_or(Error::QueryReturnedNoRows)?.get(0)
        })?
    }
}
