//! Builds' logs: a file each, of a version line and then one JSON line for each entry.
//!
//! They are not synced. The journal has what matters, and a torn last line is passed over.

use std::{
    collections::VecDeque,
    fs::{self, File},
    io::{self, BufRead, BufReader, Write},
    path::PathBuf,
};

use aenv_protocol::api::{BuildLogEntry, Level};
use aenv_statemachine::BuildId;
use parking_lot::Mutex;

const VERSION_LINE: &str = r#"{"version":1}"#;
/// How much of commands' output is kept, counted as it is stored.
const LARGEST_OUTPUT: usize = 4 << 20;
const LONGEST_LINE: usize = 4096;
/// Past the limit, this many of the latest lines are held back to explain a failure.
const TAIL: usize = 50;

pub(crate) struct Logs(PathBuf);

impl Logs {
    pub(super) fn new(dir: PathBuf) -> Self {
        Self(dir)
    }

    fn path(&self, build: BuildId) -> PathBuf {
        self.0.join(build.to_string())
    }

    /// Goes on from what an earlier node has logged. A build does without its log, if that cannot be written.
    pub(super) fn open(&self, build: BuildId) -> Log {
        let opened = self.open_to_append(build);
        let opened = opened.inspect_err(|error| tracing::warn!(%build, %error, "cannot write a build's log"));
        let (file, written) = opened.ok().unzip();
        let written = written.unwrap_or(0);
        Log(Mutex::new(Writer { file, step: "base".into(), written, tail: VecDeque::new() }))
    }

    /// Cuts off what is torn, since no reader gets past that. Returns the file with its length.
    fn open_to_append(&self, build: BuildId) -> io::Result<(File, usize)> {
        let whole = self.lines(build)?.take_while(|line| serde_json::from_str::<BuildLogEntry>(line).is_ok());
        let mut ends = Vec::from_iter(whole.scan(VERSION_LINE.len() + 1, |end, line| {
            *end += line.len() + 1;
            Some(*end)
        }));
        let mut file = File::options().append(true).create(true).open(self.path(build))?;
        let stored = file.metadata()?.len();
        // The last line may lack only its end.
        ends.pop_if(|end| *end as u64 > stored);
        let length = ends.pop().unwrap_or(0);
        file.set_len(length as u64)?;
        if length == 0 {
            writeln!(file, "{VERSION_LINE}")?;
        }
        Ok((file, length))
    }

    /// The entries so far. Blocks.
    pub(crate) fn read(
        &self,
        build: BuildId,
        skip: usize,
    ) -> io::Result<impl Iterator<Item = BuildLogEntry>> {
        Ok(self.lines(build)?.skip(skip).map_while(|line| serde_json::from_str(&line).ok()))
    }

    /// Blocks.
    pub(crate) fn last(&self, build: BuildId) -> io::Result<Option<BuildLogEntry>> {
        Ok(self.lines(build)?.last().and_then(|line| serde_json::from_str(&line).ok()))
    }

    fn lines(&self, build: BuildId) -> io::Result<impl Iterator<Item = String>> {
        let file = aenv_fs::unless_missing(File::open(self.path(build)).map(Some))?;
        let mut lines = file.into_iter().flat_map(|file| BufReader::new(file).lines().map_while(Result::ok));
        if lines.next().is_some_and(|first| first.ends_with('}') && first != VERSION_LINE) {
            return Err(io::Error::other("it was written by a newer release: upgrade aenv"));
        }
        Ok(lines)
    }

    pub(super) fn retain(&self, keep: impl Fn(BuildId) -> bool) -> io::Result<()> {
        for entry in fs::read_dir(&self.0)? {
            let entry = entry?;
            if entry.file_name().to_str().and_then(|name| name.parse().ok()).is_some_and(|id| !keep(id)) {
                fs::remove_file(entry.path())?;
            }
        }
        Ok(())
    }
}

pub(super) struct Log(Mutex<Writer>);

struct Writer {
    file: Option<File>,
    step: String,
    written: usize,
    tail: VecDeque<String>,
}

impl Writer {
    fn write(&mut self, level: Level, message: &str) {
        let message = message[..message.floor_char_boundary(2 * LONGEST_LINE)].to_owned();
        let entry = BuildLogEntry {
            timestamp: jiff::Timestamp::now(),
            level,
            step: Some(self.step.clone()),
            message,
        };
        let line = serde_json::to_string(&entry).expect("strings and a time are JSON") + "\n";
        self.written += line.len();
        // A line after a torn one would be lost with it.
        self.file.take_if(|file| file.write_all(line.as_bytes()).is_err());
    }
}

impl Log {
    /// Names the step that the next entries, and a failure, belong to.
    pub(super) fn enter(&self, step: impl ToString) {
        let mut writer = self.0.lock();
        writer.step = step.to_string();
        writer.tail.clear();
    }

    pub(super) fn info(&self, message: impl AsRef<str>) {
        self.0.lock().write(Level::Info, message.as_ref());
    }

    pub(super) fn warn(&self, message: impl AsRef<str>) {
        self.0.lock().write(Level::Warn, message.as_ref());
    }

    pub(super) fn output(&self, line: String) {
        let mut writer = self.0.lock();
        if writer.written < LARGEST_OUTPUT {
            writer.write(Level::Info, &line);
            if writer.written >= LARGEST_OUTPUT {
                writer.write(
                    Level::Warn,
                    "The log has reached 4 MiB. Further output is shown only if its step fails.",
                );
            }
        } else {
            if writer.tail.len() == TAIL {
                writer.tail.pop_front();
            }
            writer.tail.push_back(line);
        }
    }

    /// Writes the last entry, and returns the step that failed.
    pub(super) fn fail(&self, message: &str) -> String {
        let mut writer = self.0.lock();
        std::mem::take(&mut writer.tail).iter().for_each(|line| writer.write(Level::Info, line));
        writer.write(Level::Error, message);
        writer.step.clone()
    }
}

/// Cuts a stream of output into lines. A carriage return ends one too, as progress bars write it.
#[derive(Default)]
pub(super) struct Lines(Vec<u8>);

impl Lines {
    pub(super) fn push(&mut self, bytes: &[u8], each: &mut impl FnMut(String)) {
        for &byte in bytes {
            let is_end = matches!(byte, b'\n' | b'\r');
            let is_inside_character = byte & 0xc0 == 0x80 && self.0.len() < LONGEST_LINE + 4;
            if is_end || (self.0.len() >= LONGEST_LINE && !is_inside_character) {
                self.flush(each);
            }
            self.0.extend((!is_end).then_some(byte));
        }
    }

    pub(super) fn flush(&mut self, each: &mut impl FnMut(String)) {
        if !self.0.is_empty() {
            each(String::from_utf8_lossy(&self.0).into_owned());
            self.0.clear();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &str = include_str!("../../fixtures/build-log-v1.jsonl");

    fn messages(logs: &Logs, skip: usize) -> io::Result<Vec<String>> {
        Ok(logs.read(1.into(), skip)?.map(|entry| entry.message).collect())
    }

    #[test]
    fn version_1_is_read_up_to_a_torn_line_and_a_newer_one_is_refused() {
        let dir = tempfile::tempdir().unwrap();
        let logs = Logs::new(dir.path().into());
        let write = |text: &str| fs::write(logs.path(1.into()), text).unwrap();
        write(VERSION_1);
        assert_eq!(messages(&logs, 1).unwrap(), ["it failed"]);
        write(&VERSION_1[..VERSION_1.len() - 5]);
        assert_eq!(messages(&logs, 0).unwrap(), ["hello"]);
        write(&VERSION_1.replacen(":1}", ":2}", 1));
        assert!(messages(&logs, 0).unwrap_err().to_string().contains("newer release"));
    }

    #[test]
    fn next_node_appends_to_the_whole_lines_wherever_the_log_was_cut() {
        let dir = tempfile::tempdir().unwrap();
        let logs = Logs::new(dir.path().into());
        for cut in (0..=VERSION_1.len()).map(|length| &VERSION_1[..length]) {
            fs::write(logs.path(1.into()), cut).unwrap();
            logs.open(1.into()).info("again");
            let whole = &["hello", "it failed"][..cut.matches('\n').count().saturating_sub(1)];
            assert_eq!(messages(&logs, 0).unwrap(), [whole, &["again"]].concat());
        }
    }

    #[test]
    fn endless_output_is_bounded_and_its_end_still_explains_the_failure() {
        let dir = tempfile::tempdir().unwrap();
        let logs = Logs::new(dir.path().into());
        let log = logs.open(1.into());
        let mut lines = Lines::default();
        lines.push(&vec![b'x'; 5 << 20], &mut |line| log.output(line));
        lines.push(b"\r\nlast words\n", &mut |line| log.output(line));
        log.fail("it failed");
        assert!(fs::metadata(logs.path(1.into())).unwrap().len() < 9 << 19);
        assert!(messages(&logs, 0).unwrap().ends_with(&["last words".into(), "it failed".into()]));
    }
}
