//! One row in each format, and back.
//!
//! Every format holds the whole row and takes exactly one line for it. All else on the line is
//! derived from the row, so a checker proves a line unedited by rendering it again.

use serde_json::{Value, json};

use super::Cursor;
use crate::describe::Plain;

const CSV_HEADER: &str = "lsn,time,key,peer,kind,outcome,sandbox,op,reason,event,cursor\n";
const CSV_EVENT_COLUMN: usize = 9;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    /// JSON Lines
    #[value(name = "json", alias = "jsonl")]
    JsonLines,
    /// Comma-separated values
    Csv,
    /// CloudEvents 1.0, one JSON event per line
    #[value(name = "cloudevents")]
    CloudEvents,
}

impl Format {
    pub(super) fn header(self) -> &'static str {
        if self == Self::Csv { CSV_HEADER } else { "" }
    }

    /// The row's line, with its newline.
    pub(super) fn render(self, mut row: Value, cursor: Cursor) -> Vec<u8> {
        if self == Self::Csv {
            return csv_line(&row, cursor);
        }
        row["cursor"] = cursor.to_string().into();
        let mut value = if self == Self::CloudEvents { cloud_event(row, cursor) } else { row };
        value.sort_all_objects();
        format!("{value}\n").into_bytes()
    }

    /// The format of a line, and its row without the cursor.
    pub(super) fn parse(line: &[u8]) -> Option<(Self, Value)> {
        let (format, mut row) = if line.starts_with(b"{") {
            let mut value: Value = serde_json::from_slice(line).ok()?;
            match value.get("specversion") {
                Some(_) => (Self::CloudEvents, value.get_mut("data")?.take()),
                None => (Self::JsonLines, value),
            }
        } else {
            let cells =
                csv::ReaderBuilder::new().has_headers(false).from_reader(line).records().next()?.ok()?;
            (Self::Csv, serde_json::from_str(cells.get(CSV_EVENT_COLUMN)?).ok()?)
        };
        row.as_object_mut()?.remove("cursor");
        Some((format, row))
    }
}

fn cloud_event(row: Value, cursor: Cursor) -> Value {
    let mut event = json!({
        "specversion": "1.0",
        // The chain's hash is the same in every export of a record, and differs between nodes.
        "id": cursor.head.hash.to_string(),
        "source": "/aenv/journal",
        "type": format!("aenv.{}", row["kind"].as_str().unwrap_or_default()),
        "time": row["time"],
        "sequence": format!("{:020}", cursor.head.lsn),
        "datacontenttype": "application/json",
    });
    if let Some(subject) = row.get("sandbox").or(row.get("snapshot")) {
        event["subject"] = subject.clone();
    }
    event["data"] = row;
    event
}

fn csv_line(row: &Value, cursor: Cursor) -> Vec<u8> {
    let actor = &row["actor"];
    let texts = [
        &row["time"],
        &actor["key"],
        &actor["peer"],
        &row["kind"],
        &row["outcome"],
        &row["sandbox"],
        &row["op"],
        &row["reason"],
    ];
    let cells = [cursor.head.lsn.to_string()]
        .into_iter()
        .chain(texts.map(|value| text_cell(value.as_str().unwrap_or_default())))
        .chain([row.to_string(), cursor.to_string()]);
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record(cells).expect("memory takes any write");
    writer.into_inner().expect("memory takes any write")
}

/// A cell that stays on its line, and that a spreadsheet does not run as a formula.
fn text_cell(text: &str) -> String {
    let guard = if text.trim_start().starts_with(['=', '+', '-', '@']) { "'" } else { "" };
    format!("{guard}{}", Plain(text))
}
