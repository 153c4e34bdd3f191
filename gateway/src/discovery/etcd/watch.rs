//! Lists the nodes' keys and watches them, for ever.
//!
//! Every new connection lists again. Going on from the last revision would save that, but an etcd
//! that has lost its data or been restored counts the same revisions anew, and says nothing of it.

use std::{convert::Infallible, sync::Arc, time::Duration};

use tokio::{sync::mpsc::Sender, time::sleep};

use super::client::{Etcd, EtcdError, Event, KeyValue};
use crate::discovery::trouble::Trouble;

const PROBE_EVERY: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_millis(500);

pub(super) enum News {
    /// All that there is.
    Listed(Vec<KeyValue>),
    /// Whole transactions, in order.
    Changed(Vec<Event>),
    /// Nothing more is known until the next list.
    Away,
}

pub(super) async fn watch(etcd: Arc<Etcd>, folder: String, news: Sender<News>) {
    let mut trouble = Trouble::new("watch etcd", RETRY);
    while !news.is_closed() {
        let Err(error) = list_and_watch(&etcd, &folder, &news, &mut trouble).await;
        let _ = news.send(News::Away).await;
        trouble.failed(error.to_string()).await;
    }
}

async fn list_and_watch(
    etcd: &Etcd,
    folder: &str,
    news: &Sender<News>,
    trouble: &mut Trouble,
) -> Result<Infallible, EtcdError> {
    let etcd = etcd.connect().await?;
    let (stored, revision) = etcd.list(folder).await?;
    let mut watch = etcd.watch(folder, revision).await?;
    trouble.succeeded();
    let _ = news.send(News::Listed(stored)).await;
    let relay = async {
        loop {
            let _ = news.send(News::Changed(watch.next().await?)).await;
        }
    };
    // A quiet watch looks like a dead one. A read proves the connection, the login and the quorum.
    let probe = async {
        loop {
            sleep(PROBE_EVERY).await;
            etcd.get(folder).await?;
        }
    };
    tokio::select! {
        failure = relay => failure,
        failure = probe => failure,
    }
}
