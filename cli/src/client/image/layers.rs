//! A bar for each layer of a node's pull or push.

use aenv_protocol::api::{ProgressLine, RESTARTING};
use anyhow::{Result, anyhow};
use indicatif::MultiProgress;

use crate::client::body::{Cut, Lines, Unread};
use crate::progress::bar;

/// In case it is the call that brings its nodes down.
const MOST_ATTEMPTS: usize = 10;

/// Follows the answer to `call`, and calls again if the node goes away with it. The front has that wait for the
/// next node, which finds the layers that were done.
pub(super) async fn follow_through(call: impl AsyncFn() -> Result<Unread>) -> Result<String> {
    for _ in 1..MOST_ATTEMPTS {
        match follow(call().await?).await {
            Err(error) if error.is::<Cut>() => eprintln!("warning: {error}: asking again"),
            ended => return ended,
        }
    }
    follow(call().await?).await
}

/// Shows the answer's lines until the last, and returns the image that it names.
pub(super) async fn follow(answer: Unread) -> Result<String> {
    let (all, mut bars) = (MultiProgress::new(), Vec::new());
    let mut lines = Lines::of(answer);
    loop {
        let layers = match lines.next().await? {
            ProgressLine::Layers(layers) => layers,
            ProgressLine::Image(image) => return Ok(image),
            ProgressLine::Error(error) => {
                let (is_cut, error) = (
                    error.error_code.as_deref() == Some(RESTARTING),
                    anyhow!("HTTP {}: {}", error.code, error.message),
                );
                return Err(if is_cut { error.context(Cut) } else { error });
            }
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
