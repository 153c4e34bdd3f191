//! The HTML report, as markup and in a browser.

use std::{fs, process};

use aenv_replay::Report;
use serde_json::{Value, json};

use crate::*;

#[test]
fn report_escapes_users_text_and_loads_nothing() {
    let node = Story::new(Retention::Everything).node;
    let page = Report::read(&node.history(), None, 100).unwrap().to_string();
    assert_eq!(page.matches("<details").count(), 7);
    assert!(page.contains("&#60;img src=x"));
    for markup in ["<img", "<script", "<link", "url(", "://"] {
        assert!(!page.contains(markup), "{markup}");
    }
}

#[test]
fn limit_keeps_the_newest_sandboxes_with_their_ancestors_and_says_so() {
    let story = Story::new(Retention::Everything);
    let page = Report::read(&story.node.history(), None, 2).unwrap().to_string();
    let has = |id| page.contains(&format!("<details id=\"s{id}\""));
    assert_eq!(
        [story.grandchild, story.forks[2], story.parent, story.forks[0]].map(has),
        [true, true, true, false]
    );
    assert!(page.contains("left out: 2."));
}

#[test]
fn empty_journal_gives_a_page_that_says_so() {
    let node = Node::new(Retention::Everything);
    assert!(Report::read(&node.history(), None, 100).unwrap().to_string().contains("no sandboxes yet"));
}

/// The report allows no script of its own, so a page around it measures it.
const PROBE: &str = r##"<!doctype html><iframe src="report.html" width="1200" height="900"></iframe><script>
onload = () => {
  const page = frames[0].document;
  const all = (selector) => [...page.querySelectorAll(selector)];
  const box = (element) => element.getBoundingClientRect();
  const visible = () => all("table").filter((table) => table.checkVisibility()).length;
  const closed = visible();
  all("summary")[1].click();
  const spans = all("summary .bar i");
  // Escaped so that the dump of this page leaves the JSON as it is.
  const escape = (c) => "\\u00" + c.charCodeAt(0).toString(16);
  document.body.textContent = "RESULT" + JSON.stringify({
    title: page.title,
    images: page.images.length,
    overflows: page.documentElement.scrollWidth > page.documentElement.clientWidth,
    tables: [closed, visible()],
    drawn: spans.every((i) => box(i).width >= 2 && box(i).height > 0 && box(i).left >= box(i.parentNode).left - 1
      && box(i).right <= box(i.parentNode).right + 6),
    colours: new Set(spans.map((i) => frames[0].getComputedStyle(i).backgroundColor)).size,
    links: all("#tree a").map((a) => page.querySelector(a.hash + " summary code").textContent === a.textContent),
    names: all("#tree b").map((b) => b.textContent),
  }).replace(/[<>&]/g, escape) + "RESULT";
};
</script>"##;

#[test]
#[ignore = "needs chromium; run by scripts/test --full"]
fn browser_draws_the_timelines_and_shows_hostile_names_as_text() {
    let node = Story::new(Retention::Everything).node;
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("report.html"), Report::read(&node.history(), None, 100).unwrap().to_string())
        .unwrap();
    fs::write(dir.path().join("probe.html"), PROBE).unwrap();
    let output = process::Command::new("chromium")
        .args(["--headless", "--no-sandbox", "--disable-gpu", "--allow-file-access-from-files", "--dump-dom"])
        .args(["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"])
        .arg(format!("--user-data-dir={}/profile", dir.path().display()))
        .arg(format!("file://{}/probe.html", dir.path().display()))
        .output()
        .expect("cannot run chromium: install Debian's chromium package");
    let dom = String::from_utf8_lossy(&output.stdout);
    let result =
        dom.split("RESULT").nth(1).unwrap_or_else(|| panic!("{}", String::from_utf8_lossy(&output.stderr)));
    let shown = HOSTILE.replace('\n', "\\n").replace('\u{1b}', "\\u{1b}");
    assert_eq!(
        serde_json::from_str::<Value>(result).unwrap(),
        json!({
            "title": "aenv journal report",
            "images": 0,
            "overflows": false,
            "tables": [0, 1],
            "drawn": true,
            "colours": 6,
            "links": vec![true; 7],
            "names": ["base:default", format!("{shown}:default")],
        })
    );
}
