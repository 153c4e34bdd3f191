//! Signs of life during long work. They show on standard error, if that is a terminal.

use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// A bar of bytes.
pub(crate) fn bar(name: &str, stage: &str) -> ProgressBar {
    let style =
        ProgressStyle::with_template("{prefix:12} {msg:11} [{wide_bar}] {bytes:>10} / {total_bytes:<10}");
    let bar = ProgressBar::new(0).with_style(style.expect("the template is valid").progress_chars("=> "));
    bar.with_prefix(name.to_owned()).with_message(stage.to_owned()).with_finish(ProgressFinish::Abandon)
}

/// Bytes, of a total that is not known.
pub(crate) fn counter(stage: &str) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg:11} {bytes:>10}").expect("the template is valid");
    ProgressBar::no_length()
        .with_style(style)
        .with_message(stage.to_owned())
        .with_finish(ProgressFinish::Abandon)
}

/// For work of unknown length. It leaves no trace.
pub(crate) fn spinner(doing: &str) -> ProgressBar {
    let style =
        ProgressStyle::with_template("{spinner} {wide_msg} {elapsed}").expect("the template is valid");
    let spinner = ProgressBar::new_spinner().with_style(style).with_message(doing.to_owned());
    spinner.enable_steady_tick(Duration::from_millis(100));
    spinner.with_finish(ProgressFinish::AndClear)
}

/// Waits for `work`, with a spinner once that has taken a moment.
pub(crate) async fn during<T>(doing: &str, work: impl Future<Output = T>) -> T {
    let mut work = std::pin::pin!(work);
    if let Ok(done) = tokio::time::timeout(Duration::from_millis(300), &mut work).await {
        return done;
    }
    let _spinner = spinner(doing);
    work.await
}
