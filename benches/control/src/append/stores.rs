//! Logs to compare, each set up for appends that survive a power cut and are as fast as that allows.

use std::{path::Path, sync::Arc};

use aenv_journal::{FsDisk, Journal, Options, Space};
use anyhow::{Result, ensure};
use raft_engine::{LogBatch, ReadableSize};

use crate::sized;

pub(super) trait Store: Send + 'static {
    /// Returns once all the records are durable.
    fn append(&mut self, records: &[Vec<u8>]) -> Result<()>;
}

pub(super) struct Log(Journal<FsDisk>);

impl Log {
    pub(super) fn open(dir: &Path) -> Result<Self> {
        Ok(Self(Journal::open(FsDisk::new(dir), Options::default())?.0))
    }
}

impl Store for Log {
    fn append(&mut self, records: &[Vec<u8>]) -> Result<()> {
        Ok(self.0.append(records, Space::Ordinary).map(drop)?)
    }
}

/// One connection with an exclusive lock, a table with no index, and a prepared statement.
pub(super) struct Sqlite(rusqlite::Connection);

impl Sqlite {
    pub(super) fn open(path: &Path) -> Result<Self> {
        let connection = rusqlite::Connection::open(path)?;
        connection.pragma_update(None, "locking_mode", "EXCLUSIVE")?;
        let mode: String =
            connection.pragma_update_and_check(None, "journal_mode", "WAL", |row| row.get(0))?;
        ensure!(mode == "wal", "SQLite's journal mode is {mode}");
        connection.pragma_update(None, "synchronous", "FULL")?;
        connection.execute("CREATE TABLE log (position INTEGER PRIMARY KEY, record BLOB NOT NULL)", [])?;
        Ok(Self(connection))
    }
}

impl Store for Sqlite {
    fn append(&mut self, records: &[Vec<u8>]) -> Result<()> {
        self.0.prepare_cached("BEGIN")?.execute([])?;
        let mut insert = self.0.prepare_cached("INSERT INTO log (record) VALUES (?)")?;
        records.iter().try_for_each(|record| insert.execute([record]).map(drop))?;
        Ok(self.0.prepare_cached("COMMIT")?.execute([]).map(drop)?)
    }
}

/// Its log files are filled beforehand and recycled, so that a sync commits no metadata.
pub(super) struct Raft {
    engine: Arc<raft_engine::Engine>,
    region: u64,
    position: u64,
    batch: LogBatch,
}

impl Raft {
    pub(super) fn open(dir: &Path) -> Result<Self> {
        let config = raft_engine::Config {
            dir: dir.display().to_string(),
            prefill_for_recycle: true,
            target_file_size: ReadableSize::mb(sized(128, 1)),
            prefill_limit: Some(ReadableSize::mb(sized(384, 2))),
            ..Default::default()
        };
        let engine = Arc::new(raft_engine::Engine::open(config)?);
        Ok(Self { engine, region: 0, position: 0, batch: LogBatch::default() })
    }

    /// The same engine, for a thread that writes beside others. It groups their commits itself.
    pub(super) fn for_writer(&self, writer: usize) -> Self {
        Self { engine: self.engine.clone(), region: writer as u64, position: 0, batch: LogBatch::default() }
    }
}

/// A record as an entry of the log, which is what raft-engine indexes most cheaply.
struct Indexed;

impl raft_engine::MessageExt for Indexed {
    type Entry = protobuf::well_known_types::BytesValue;

    fn index(entry: &Self::Entry) -> u64 {
        entry.value.last_chunk().map_or(0, |position| u64::from_le_bytes(*position))
    }
}

impl Store for Raft {
    fn append(&mut self, records: &[Vec<u8>]) -> Result<()> {
        let entries = records.iter().map(|record| {
            self.position += 1;
            let value = [record.as_slice(), &self.position.to_le_bytes()].concat();
            protobuf::well_known_types::BytesValue { value, ..Default::default() }
        });
        self.batch.add_entries::<Indexed>(self.region, &entries.collect::<Vec<_>>())?;
        Ok(self.engine.write(&mut self.batch, true).map(drop)?)
    }
}
