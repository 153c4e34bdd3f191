//! A bar for each layer of a node's pull or push.

use aenv_protocol::api::ProgressLine;
use anyhow::{Result, bail};
use indicatif::MultiProgress;

use crate::client::body::{Lines, Unread};
use crate::progress::bar;

/// Shows the answer's lines until the last, and returns the image that it names.
pub(super) async fn follow(answer: Unread) -> Result<String> {
    let (all, mut bars) = (MultiProgress::new(), Vec::new());
    let mut lines = Lines::of(answer);
    loop {
        let layers = match lines.next().await? {
            ProgressLine::Layers(layers) => layers,
            ProgressLine::Image(image) => return Ok(image),
            ProgressLine::Error(error) => bail!("HTTP {}: {}", error.code, error.message),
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
