//! Progress bars for a node's pull or push. They show on standard error, if that is a terminal.

use aenv_protocol::rest::ErrorBody;
use anyhow::{Context, Result, bail};
use http::Response;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};
use serde::Deserialize;

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Line {
    Layers(Vec<Layer>),
    Image(String),
    Error(ErrorBody),
}

#[derive(Deserialize)]
struct Layer {
    digest: String,
    stage: String,
    done: u64,
    total: u64,
}

pub(super) fn bar(name: &str, stage: &str) -> ProgressBar {
    let style =
        ProgressStyle::with_template("{prefix:12} {msg:11} [{wide_bar}] {bytes:>10} / {total_bytes:<10}");
    let bar = ProgressBar::new(0).with_style(style.expect("the template is valid").progress_chars("=> "));
    bar.with_prefix(name.to_owned()).with_message(stage.to_owned()).with_finish(ProgressFinish::Abandon)
}

/// Shows the answer's lines until the last, and returns the image that it names.
pub(super) async fn follow(answer: Response<Incoming>) -> Result<String> {
    let (all, mut bars) = (MultiProgress::new(), Vec::new());
    let (mut body, mut unread) = (answer.into_body(), Vec::new());
    loop {
        let frame = body.frame().await.context("the node ended its answer early")?;
        unread.extend(frame.context("the connection to the node broke")?.into_data().unwrap_or_default());
        while let Some(end) = unread.iter().position(|byte| *byte == b'\n') {
            let line: Vec<_> = unread.drain(..=end).collect();
            let layers = match serde_json::from_slice(&line).context("the answer is not a node's")? {
                Line::Layers(layers) => layers,
                Line::Image(image) => return Ok(image),
                Line::Error(error) => bail!("HTTP {}: {}", error.code, error.message),
            };
            for (index, layer) in layers.into_iter().enumerate() {
                if index == bars.len() {
                    bars.push(all.add(bar("", "")));
                }
                let hex = layer.digest.trim_start_matches("sha256:").chars().filter(char::is_ascii_hexdigit);
                bars[index].set_prefix(hex.take(12).collect::<String>());
                bars[index].set_message(layer.stage.to_lowercase().escape_debug().to_string());
                bars[index].set_length(layer.total);
                bars[index].set_position(layer.done);
            }
        }
    }
}
