//! Prints a list as a table for people, or as JSON for programs.

use std::io::{self, IsTerminal};

use anyhow::Result;
use clap::{Args, ValueEnum};
use serde::Serialize;

#[derive(Args)]
pub(crate) struct Listing {
    /// [default: table on a terminal, otherwise json]
    #[arg(long, value_name = "FORMAT")]
    output: Option<Format>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Table,
    Json,
}

impl Listing {
    pub(crate) fn print<T: Serialize, const N: usize>(
        &self,
        items: &[T],
        headings: [&str; N],
        cells: impl Fn(&T) -> [String; N],
    ) -> Result<()> {
        let default = if io::stdout().is_terminal() { Format::Table } else { Format::Json };
        let text = match self.output.unwrap_or(default) {
            Format::Table => table(headings, items.iter().map(cells)),
            Format::Json => serde_json::to_string_pretty(items)?,
        };
        Ok(say!("{text}")?)
    }
}

/// Quotes need no escape here.
fn escaped(part: &str) -> String {
    let text = part.trim_end_matches(['"', '\'']);
    format!("{}{}", text.escape_debug(), &part[text.len()..])
}

fn table<const N: usize>(headings: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let printable = |cell: String| match cell.as_str() {
        "" => "-".to_owned(),
        text => text.split_inclusive(['"', '\'']).map(escaped).collect(),
    };
    let mut all = vec![headings.map(str::to_owned)];
    all.extend(rows.map(|row| row.map(printable)));
    let widest = |column: usize| all.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: [usize; N] = std::array::from_fn(widest);
    let line = |row: &[String; N]| {
        let padded = row.iter().zip(widths);
        let line: String = padded.map(|(cell, w)| format!("{cell:w$}  ")).collect();
        line.trim_end().to_owned()
    };
    all.iter().map(line).collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_line_up_and_cells_cannot_drive_the_terminal() {
        let rows = [["long name", ""], ["\x1b[2J", "x"]].map(|row| row.map(str::to_owned));
        assert_eq!(table(["A", "B"], rows.into_iter()), "A          B\nlong name  -\n\\u{1b}[2J  x");
    }
}
