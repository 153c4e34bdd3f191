//! The audit log in each format, and what a kept cursor detects.

use aenv_replay::{CheckError, Cursor, Error, Exporter, Format, check_export};
use serde_json::{Value, json};

use crate::*;

const FORMATS: [Format; 3] = [Format::JsonLines, Format::Csv, Format::CloudEvents];

fn export(node: &Node, format: Format, after: Option<Cursor>) -> (String, Cursor) {
    let mut exporter = Exporter::new(&node.history(), format, after).unwrap();
    let mut out = Vec::new();
    exporter.write(&mut out).unwrap();
    (String::from_utf8(out).unwrap(), exporter.cursor())
}

#[test]
fn rows_say_who_what_when_and_how_it_went_and_hold_no_secret() {
    let node = Story::new(Retention::Everything).node;
    let [lines, table, events] = FORMATS.map(|format| export(&node, format, None).0);
    for text in [&lines, &table, &events] {
        let as_numbers = serde_json::to_string(SECRET).unwrap();
        assert!(text.contains("[sealed]") && !text.contains("hunter2") && !text.contains(&as_numbers));
    }

    let first = |text: &str| serde_json::from_str::<Value>(text.lines().next().unwrap()).unwrap();
    let (row, event) = (first(&lines), first(&events));
    let time = "2027-01-15T08:00:03.000Z";
    assert_eq!(row["actor"], json!({"type": "client", "key": HOSTILE, "peer": "192.0.2.7:4000"}));
    assert_eq!(
        json!([row["kind"], row["time"], row["outcome"]]),
        json!(["create_requested", time, "requested"])
    );
    assert_eq!(
        json!([
            event["specversion"],
            event["id"],
            event["type"],
            event["subject"],
            event["time"],
            event["data"]
        ]),
        json!(["1.0", row["hash"], "aenv.create_requested", row["sandbox"], time, row]),
    );

    let rows: Vec<_> =
        csv::Reader::from_reader(table.as_bytes()).into_records().map(Result::unwrap).collect();
    assert_eq!(rows.len() as u64, node.journal.last().0);
    assert!(rows[0][2].starts_with("'=1+1\\n"));
    assert!(
        rows.iter().flatten().all(|cell| !cell.starts_with(['=', '+', '-', '@']) && !cell.contains('\n'))
    );
}

#[test]
fn resumed_exports_join_into_the_whole() {
    for format in FORMATS {
        let mut node = Story::new(Retention::Everything).node;
        let (early, cursor) = export(&node, format, None);
        node.create(None);
        let (late, head) = export(&node, format, Some(cursor.to_string().parse().unwrap()));
        assert_eq!(head, export(&node, Format::JsonLines, None).1);

        let joined = early + &late;
        assert_eq!(check_export(joined.as_bytes(), None, head).unwrap().confirmed, node.journal.last().0);
        assert_eq!(check_export(joined.as_bytes(), None, cursor).unwrap().later, 2);
        assert_eq!(check_export(late.as_bytes(), Some(cursor), head).unwrap().confirmed, 2);
        assert!(matches!(check_export(late.as_bytes(), None, head), Err(CheckError::NoStart(_))));
    }
}

#[test]
fn any_edited_dropped_or_reordered_row_is_detected() {
    let mut node = Node::new(Retention::Everything);
    let sandbox = node.create(None);
    node.kill(sandbox);
    for format in FORMATS {
        let (text, head) = export(&node, format, None);
        let passes = |lines: &[&str]| check_export(lines.join("\n").as_bytes(), None, head).is_ok();
        let lines: Vec<_> = text.lines().collect();
        assert!(passes(&lines));
        for row in usize::from(format == Format::Csv)..lines.len() {
            assert!(!passes(&[&lines[..row], &lines[row + 1..]].concat()));
            assert!(!passes(&[&lines[..=row], &lines[row..]].concat()));
            if row + 1 < lines.len() {
                let mut swapped = lines.clone();
                swapped.swap(row, row + 1);
                assert!(!passes(&swapped));
            }
        }
        for at in (0..text.len() - 1).step_by(7) {
            let mut edited = text.clone().into_bytes();
            edited[at] ^= 1;
            assert!(check_export(&edited[..], None, head).is_err(), "{format:?} at {at}");
        }
    }
}

#[test]
fn another_history_neither_passes_for_an_export_nor_takes_its_cursor() {
    let (mut node, mut other) = (Node::new(Retention::Everything), Node::new(Retention::Everything));
    other.now.0 += 1;
    node.create(None);
    other.create(None);
    let (_, head) = export(&node, Format::JsonLines, None);
    let (forged, _) = export(&other, Format::JsonLines, None);
    assert!(matches!(check_export(forged.as_bytes(), None, head), Err(CheckError::Diverged(Lsn(2)))));
    assert!(matches!(Exporter::new(&other.history(), Format::Csv, Some(head)), Err(Error::Diverged(Lsn(2)))));
}

#[test]
fn cursor_that_retention_overtook_is_refused() {
    let mut node = Node::new(Retention::Bytes(0));
    node.create(None);
    let (_, cursor) = export(&node, Format::JsonLines, None);
    for _ in 0..10 {
        node.create(None);
    }
    node.checkpoint();
    assert!(matches!(Exporter::new(&node.history(), Format::Csv, Some(cursor)), Err(Error::Read(_))));
    let (text, head) = export(&node, Format::Csv, None);
    assert!(check_export(text.as_bytes(), None, head).unwrap().confirmed < 20);
}
