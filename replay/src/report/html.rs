//! The report's markup. Every string that a user may have chosen goes through [`Text`].

use std::fmt::{self, Display, Formatter, Write};

use aenv_statemachine::{EndReason, Timestamp};

use super::{Report, Timeline};
use crate::{
    Anchor,
    describe::{Plain, actor_text, details, rfc3339},
    lineage::{Id, Node, Row},
};

const STYLE: &str = include_str!("style.css");

/// Text, escaped for an element's content or a quoted attribute.
struct Text<'a>(&'a str);

impl Display for Text<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        Plain(self.0).to_string().chars().try_for_each(|c| match c {
            '&' | '<' | '>' | '"' | '\'' => write!(f, "&#{};", u32::from(c)),
            _ => f.write_char(c),
        })
    }
}

/// A stretch of time, drawn across the full width.
#[derive(Clone, Copy)]
struct Axis {
    from: Timestamp,
    to: Timestamp,
}

impl Axis {
    fn millis(self) -> u64 {
        self.to.0.saturating_sub(self.from.0)
    }

    fn percent(self, at: Timestamp) -> f64 {
        at.0.saturating_sub(self.from.0) as f64 * 100.0 / self.millis().max(1) as f64
    }
}

fn duration(millis: u64) -> String {
    match millis {
        0..1000 => format!("{millis} ms"),
        1000..120_000 => format!("{:.1} s", millis as f64 / 1e3),
        120_000..7_200_000 => format!("{:.1} min", millis as f64 / 6e4),
        _ => format!("{:.1} h", millis as f64 / 3.6e6),
    }
}

fn is_fault(node: &Node) -> bool {
    node.ending.is_some_and(EndReason::is_platform_fault)
}

impl Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let rows = self.lineage.rows();
        writeln!(
            f,
            r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>aenv journal report</title>
<style>{STYLE}</style>
<h1>aenv journal report</h1>"#
        )?;
        self.summary(f, &rows)?;
        self.timelines(f, &rows)?;
        tree(f, &rows)?;
        writeln!(f, "<footer>Journal head <code>{}</code></footer>\n</html>", Anchor(self.head))
    }
}

impl Report {
    fn summary(&self, f: &mut Formatter<'_>, rows: &[Row<'_>]) -> fmt::Result {
        let count = |test: fn(&Row<'_>) -> bool| rows.iter().filter(|row| test(row)).count();
        write!(f, r#"<dl id="summary">"#)?;
        for (label, figure) in [
            ("sandboxes", self.timelines.len()),
            ("forks", count(|row| row.role == "fork")),
            ("snapshots", count(|row| row.role == "snapshot")),
            ("running", count(|row| row.node.state == "running")),
            ("paused", count(|row| row.node.state == "paused")),
            ("ended", count(|row| row.node.ending.is_some())),
            ("platform faults", count(|row| is_fault(row.node))),
        ] {
            write!(f, "<div><dt>{label}</dt><dd>{figure}</dd></div>")?;
        }
        writeln!(f, "</dl>")?;
        if self.omitted > 0 {
            let advice = "Raise <code>--limit</code> to see them.";
            writeln!(f, "<p>Older sandboxes left out: {}. {advice}</p>", self.omitted)?;
        }
        Ok(())
    }

    fn timelines(&self, f: &mut Formatter<'_>, rows: &[Row<'_>]) -> fmt::Result {
        writeln!(f, r#"<section id="timelines"><h2>Timelines</h2>"#)?;
        let starts = self.timelines.values().filter_map(|timeline| timeline.phases.first());
        let Some(from) = starts.map(|(at, _)| *at).min() else {
            return writeln!(f, "<p>The journal has no sandboxes yet.</p></section>");
        };
        let to = self.timelines.values().map(|timeline| self.last_moment(timeline)).max().unwrap_or(from);
        let axis = Axis { from, to };
        write!(f, r#"<p class="legend">Open a row for its events."#)?;
        for (class, label) in [
            ("creating", "starting"),
            ("running", "running"),
            ("pausing", "being saved"),
            ("paused", "paused"),
            ("end", "ended or moved away"),
            ("end fault", "platform fault"),
        ] {
            write!(f, r#" <span><i class="{class}"></i>{label}</span>"#)?;
        }
        write!(f, r#"</p><div class="lane scale"><span></span>"#)?;
        scale(f, axis)?;
        writeln!(f, "</div>")?;

        for Row { node, .. } in rows {
            let Id::Sandbox(id) = node.id else { continue };
            let timeline = &self.timelines[&id];
            write!(f, r#"<details id="s{id}"><summary class="lane"><code>{id}</code>"#)?;
            self.bar(f, node, timeline, axis)?;
            write!(f, "{}</summary><div>", status(node))?;
            let from = timeline.phases.first().map_or(from, |(at, _)| *at);
            let own = Axis { from, to: self.last_moment(timeline) };
            scale(f, own)?;
            self.bar(f, node, timeline, own)?;
            events(f, timeline)?;
            writeln!(f, "</div></details>")?;
        }
        writeln!(f, "</section>")
    }

    fn last_moment(&self, timeline: &Timeline) -> Timestamp {
        match timeline.phases.last() {
            Some((at, None)) => *at,
            _ => self.end,
        }
    }

    fn bar(&self, f: &mut Formatter<'_>, node: &Node, timeline: &Timeline, axis: Axis) -> fmt::Result {
        write!(f, r#"<span class="bar">"#)?;
        let ends = timeline.phases.iter().skip(1).map(|(at, _)| *at).chain([self.end]);
        for ((from, phase), to) in timeline.phases.iter().zip(ends) {
            let (left, time) = (axis.percent(*from), rfc3339(*from));
            match phase {
                Some(phase) => write!(
                    f,
                    r#"<i class="{phase}" style="left:{left:.3}%;width:{:.3}%" title="{phase} for {} from {time}"></i>"#,
                    axis.percent(to) - left,
                    duration(Axis { from: *from, to }.millis()),
                )?,
                None => write!(
                    f,
                    r#"<i class="end{}" style="left:{left:.3}%" title="{} at {time}"></i>"#,
                    if is_fault(node) { " fault" } else { "" },
                    node.status(),
                )?,
            }
        }
        write!(f, "</span>")
    }
}

fn scale(f: &mut Formatter<'_>, axis: Axis) -> fmt::Result {
    let (from, length, to) = (rfc3339(axis.from), duration(axis.millis()), rfc3339(axis.to));
    write!(f, r#"<span class="axis"><time>{from}</time><span>{length}</span><time>{to}</time></span>"#)
}

fn status(node: &Node) -> String {
    format!(r#"<span class="status{}">{}</span>"#, if is_fault(node) { " bad" } else { "" }, node.status())
}

fn events(f: &mut Formatter<'_>, timeline: &Timeline) -> fmt::Result {
    write!(f, "<table><tr><th>Position<th>Time<th>Event<th>By<th>Details")?;
    for (lsn, record) in &timeline.events {
        let (time, kind) = (rfc3339(record.envelope.at), &record.envelope.kind);
        let (actor, details) = (actor_text(&record.envelope.actor), details(record));
        write!(f, "<tr><td>{lsn}<td>{time}<td>{kind}<td>{}<td>{}", Text(&actor), Text(&details))?;
    }
    write!(f, "</table>")
}

fn tree(f: &mut Formatter<'_>, rows: &[Row<'_>]) -> fmt::Result {
    writeln!(f, r#"<section id="tree"><h2>Forks and snapshots</h2><pre>"#)?;
    for Row { node, role, branch, .. } in rows {
        write!(f, r#"<span class="branch">{branch}</span>{role} "#)?;
        match node.id {
            Id::Sandbox(id) => write!(f, r##"<a href="#s{id}">{id}</a>"##)?,
            Id::Snapshot(id) => write!(f, "{id}")?,
        }
        if let Some(name) = &node.name {
            write!(f, " <b>{}</b>", Text(name))?;
        }
        writeln!(f, "  {}", status(node))?;
    }
    writeln!(f, "</pre></section>")
}
