//! `aenv journal`: a node's history, read from its files whether or not it is running.

mod moment;
mod repair;
#[cfg(test)]
mod tests;

use std::{
    collections::BTreeSet,
    fmt::Display,
    fs::File,
    io::{self, BufReader, BufWriter, Write},
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use aenv_journal::Lsn;
use aenv_replay::{Anchor, Checked, Cursor, Exporter, Filter, Format, History, Lineage, Point, Report};
use aenv_statemachine::{SandboxId, Timestamp};
use anyhow::{Context, Result, ensure};
use clap::{Args, Subcommand};
use serde_json::{Value, json};

use super::Output;

/// How often a follower looks for new records.
const POLL: Duration = Duration::from_millis(100);

#[derive(Args)]
pub(crate) struct JournalArgs {
    /// Read this journal directory instead of the node's
    #[arg(long, global = true, value_name = "DIR")]
    dir: Option<PathBuf>,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// List events, oldest first
    Show(Show),
    /// Print the sandboxes and snapshots as they are, or were
    State {
        /// A position, an RFC 3339 time, or an age such as 15m
        #[arg(long, value_name = "WHEN", value_parser = moment::point)]
        at: Option<Point>,
        #[command(flatten)]
        style: Style,
    },
    /// Check checksums, the hash chain and checkpoints; or check an export
    Verify(Verify),
    /// Rebuild a damaged journal from what is intact, and keep the original
    Repair {
        /// Say what would be kept and lost, and change nothing
        #[arg(long)]
        dry_run: bool,
        #[command(flatten)]
        style: Style,
    },
    /// Draw the lineage of forks and snapshots
    Tree {
        /// Only this sandbox, its ancestors and its descendants
        #[arg(long, value_name = "ID")]
        sandbox: Option<SandboxId>,
        #[command(flatten)]
        style: Style,
    },
    /// Make one HTML page with a timeline per sandbox and the fork tree
    Report {
        /// Only this sandbox, its ancestors and its descendants
        #[arg(long, value_name = "ID")]
        sandbox: Option<SandboxId>,
        /// Only this many of the newest sandboxes, and their ancestors
        #[arg(long, value_name = "N", default_value_t = 1000)]
        limit: usize,
        /// Write the page here instead of to standard output
        #[arg(long, value_name = "FILE")]
        out: Option<PathBuf>,
    },
    /// Write the audit log
    Export(Export),
}

#[derive(Args)]
struct Show {
    /// Only events of these sandboxes
    #[arg(long, value_name = "ID", value_delimiter = ',')]
    sandbox: Vec<SandboxId>,
    /// Only events of these kinds, such as paused or killed
    #[arg(long, value_delimiter = ',')]
    kind: Vec<String>,
    /// Only events from this time on: RFC 3339, or an age such as 15m
    #[arg(long, value_name = "TIME", value_parser = moment::time)]
    since: Option<Timestamp>,
    /// Only events up to this time
    #[arg(long, value_name = "TIME", value_parser = moment::time)]
    until: Option<Timestamp>,
    /// Start at this position
    #[arg(long, value_name = "POSITION")]
    from: Option<u64>,
    /// Keep printing events as the node appends them
    #[arg(short, long, conflicts_with = "until")]
    follow: bool,
    #[command(flatten)]
    style: Style,
}

#[derive(Args)]
struct Export {
    /// The format
    #[arg(short, long, visible_alias = "format", value_enum, default_value = "json")]
    output: Format,
    /// Resume after the row that has this cursor
    #[arg(long)]
    cursor: Option<Cursor>,
    /// Keep writing rows as the node appends records
    #[arg(short, long)]
    follow: bool,
}

#[derive(Args)]
struct Verify {
    /// A head or an export's cursor that was kept elsewhere, which history must lead to
    #[arg(long)]
    head: Option<String>,
    /// Check this export against --head instead of the journal
    #[arg(long, value_name = "FILE", requires = "head")]
    export: Option<PathBuf>,
    /// The cursor that the export was resumed from
    #[arg(long, requires = "export")]
    cursor: Option<Cursor>,
    #[command(flatten)]
    style: Style,
}

#[derive(Args, Clone, Copy)]
struct Style {
    /// The format
    #[arg(short, long, value_enum, default_value = "text")]
    output: Output,
}

impl Style {
    fn print(self, out: &mut impl Write, text: &dyn Display, json: impl FnOnce() -> Value) -> io::Result<()> {
        match self.output {
            Output::Text => write!(out, "{text}"),
            Output::Json => writeln!(out, "{}", json()),
        }
    }
}

pub(crate) fn run(args: JournalArgs, home: &Path) -> Result<()> {
    let mut out = BufWriter::new(io::stdout().lock());
    let result = execute(args, home, &mut out);
    // What was found before a failure is still worth reading.
    let flushed = out.flush();
    result.and(flushed.map_err(Into::into))
}

fn execute(args: JournalArgs, home: &Path, out: &mut impl Write) -> Result<()> {
    let dir = args.dir.unwrap_or_else(|| home.join("journal"));
    match args.command {
        Command::Show(args) => show(&History::open(dir)?, args, out)?,
        Command::State { at, style } => {
            let moment = History::open(dir)?.state_at(at.unwrap_or(Point::End))?;
            style.print(out, &moment, || moment.to_json())?;
        }
        Command::Verify(args) => verify(&dir, args, out)?,
        Command::Repair { dry_run, style } => repair::run(&dir, dry_run, style, out)?,
        Command::Tree { sandbox, style } => {
            let lineage = Lineage::read(&History::open(dir)?, sandbox)?;
            style.print(out, &lineage, || lineage.to_json())?;
        }
        Command::Report { sandbox, limit, out: file } => {
            let report = Report::read(&History::open(dir)?, sandbox, limit)?;
            match file {
                Some(file) => std::fs::write(&file, report.to_string())
                    .with_context(|| format!("cannot write {}", file.display()))?,
                None => write!(out, "{report}")?,
            }
        }
        Command::Export(args) => export(&History::open(dir)?, args, out)?,
    }
    Ok(())
}

fn show(history: &History, args: Show, out: &mut impl Write) -> Result<()> {
    let filter = Filter { sandboxes: args.sandbox, kinds: args.kind, since: args.since, until: args.until };
    let mut records = history.records(Lsn(args.from.unwrap_or(0)))?;
    let mut kinds = BTreeSet::new();
    let mut unconfirmed = filter.kinds.as_slice();
    loop {
        for item in &mut records {
            let (head, record) = item?;
            kinds.insert(record.envelope.kind.clone());
            if !filter.matches(&record.envelope) {
                continue;
            }
            match args.style.output {
                Output::Text => writeln!(out, "{}", aenv_replay::describe_line(head.lsn, &record))?,
                Output::Json => writeln!(out, "{}", aenv_replay::describe(head.lsn, &record))?,
            }
        }
        out.flush()?;
        // A misspelt kind would otherwise look like an uneventful history.
        for kind in std::mem::take(&mut unconfirmed).iter().filter(|kind| !kinds.contains(kind.as_str())) {
            let seen = Vec::from_iter(kinds.iter().cloned()).join(", ");
            eprintln!("note: no event so far has the kind {kind:?}; the kinds seen are: {seen}");
        }
        if !args.follow {
            return Ok(());
        }
        thread::sleep(POLL);
    }
}

fn export(history: &History, Export { output, cursor, follow }: Export, out: &mut impl Write) -> Result<()> {
    let mut exporter = Exporter::new(history, output, cursor).context("cannot start the export")?;
    loop {
        match exporter.write(out) {
            // Unwrapped, so that a closed pipe is recognised as one.
            Err(aenv_replay::Error::Write(error)) => return Err(error.into()),
            result => result?,
        }
        if !follow {
            return Ok(());
        }
        thread::sleep(POLL);
    }
}

fn verify(dir: &Path, args: Verify, out: &mut impl Write) -> Result<()> {
    if let (Some(path), Some(head)) = (&args.export, &args.head) {
        let head: Cursor = head.parse().context("bad --head for an export")?;
        let file = File::open(path).with_context(|| format!("cannot open {}", path.display()))?;
        let result = aenv_replay::check_export(BufReader::new(file), args.cursor, head);
        let (text, json) = match &result {
            Ok(Checked { confirmed, later, .. }) => (
                format!("rows confirmed by the head: {confirmed}\nlater rows, not confirmed: {later}\nok\n"),
                json!({"ok": true, "confirmed": confirmed, "later": later, "problems": []}),
            ),
            Err(error) => (String::new(), json!({"ok": false, "problems": [{"message": error.to_string()}]})),
        };
        args.style.print(out, &text, || json)?;
        return result.map(drop).with_context(|| format!("{} fails verification", path.display()));
    }
    let anchor = args.head.map(|head| head.parse::<Anchor>()).transpose().context("bad --head")?;
    let verdict = aenv_replay::verify(&History::open(dir)?, anchor)?;
    args.style.print(out, &verdict, || verdict.to_json())?;
    ensure!(verdict.is_sound(), "the journal in {} fails verification", dir.display());
    Ok(())
}
