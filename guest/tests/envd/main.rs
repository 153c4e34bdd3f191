//! Every RPC and route, against the real binary in its local mode.

/// Makes a test for each codec out of each `async fn(Codec)` named.
macro_rules! in_both_codecs {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            use aenv_protocol::connect::Codec;

            #[tokio::test]
            async fn json() {
                super::$test(Codec::Json).await;
            }

            #[tokio::test]
            async fn proto() {
                super::$test(Codec::Proto).await;
            }
        }
    )*};
}

mod client;
mod command;
mod control;
mod drives;
mod files;
mod filesystem;
mod history;
mod input;
mod output;
mod process;
mod server;
mod setup;
mod tunnel;
mod watch;
