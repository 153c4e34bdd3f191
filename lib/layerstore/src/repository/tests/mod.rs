//! A promise that holds on both backends is a function of a [`Site`](site::Site), which [`bucket`] calls too.

mod bucket;
mod cost;
mod damage;
mod directory;
mod gate;
mod kills;
mod races;
mod site;
mod snapshots;
mod weed;

pub(super) use gate::Gate;

/// Makes a test on a directory of each promise, and `on_s3`, which runs them all in a bucket.
macro_rules! on_both_backends {
    ($($promise:ident),* $(,)?) => {
        mod in_a_directory {
            $(#[tokio::test]
            async fn $promise() {
                super::$promise(&super::Site::directory()).await;
            })*
        }

        pub(super) async fn on_s3(weed: &super::weed::Weed) {
            $(println!("on S3: {}", stringify!($promise));
            Box::pin($promise(&Site::new(weed.settings()))).await;)*
        }
    };
}
use on_both_backends;
