//! Idempotency keys in real etcd.

use aenv_protocol::cluster::Claim;
use futures_util::future::join_all;

use super::{super::records::Keys, NEWER, Scheduler, Server};

impl Scheduler {
    async fn claim(&self, key: &str, node: &str, replaces: Option<&str>) -> Result<String, String> {
        let claim = Claim { key: key.into(), node: node.into(), replaces: replaces.map(String::from) };
        self.claims.claim(claim).await.map(|held| held.node).map_err(|error| error.to_string())
    }
}

#[tokio::test]
#[ignore = "slow"]
async fn first_claim_holds_until_its_node_is_replaced() {
    let server = Server::start(1).await;
    let schedulers = [(); 8].map(|()| Scheduler::start(&server));
    let race = async |round: &str, replaces| {
        let claim =
            async |(at, it): (usize, &Scheduler)| it.claim("k/\0é", &format!("{round}{at}"), replaces).await;
        let mut holders = join_all(schedulers.iter().enumerate().map(claim)).await;
        holders.dedup();
        assert_eq!(holders.len(), 1, "{holders:?}");
        holders.remove(0).unwrap()
    };
    let first = race("a", None).await;
    assert_eq!(race("b", Some("another")).await, first);
    assert!(race("c", Some(&first)).await.starts_with('c'));
}

#[tokio::test]
#[ignore = "slow"]
async fn claims_share_a_lease_of_a_day_and_need_etcd() {
    let mut server = Server::start(1).await;
    let scheduler = Scheduler::start(&server);
    for key in ["a", "b", "c"] {
        scheduler.claim(key, "n1", None).await.unwrap();
    }
    let leases = server.ctl(&["lease", "list"]).await;
    let [_, lease] = leases.lines().collect::<Vec<_>>()[..] else { panic!("{leases}") };
    let term = server.ctl(&["lease", "timetolive", "--keys", lease]).await;
    assert!(term.contains("TTL(87000s)") && term.matches("/aenv/claims/").count() == 3, "{term}");

    server.kill(0);
    assert!(scheduler.claim("a", "n2", None).await.unwrap_err().contains("etcd"));
    server.revive().await;
    assert_eq!(scheduler.claim("a", "n2", None).await.unwrap(), "n1");
    server.lose_data();
    server.revive().await;
    assert_eq!(scheduler.claim("a", "n2", None).await.unwrap(), "n2");

    server.ctl(&["put", &Keys::new("/aenv/").claim("d"), NEWER]).await;
    assert!(scheduler.claim("d", "n1", None).await.unwrap_err().contains("newer release"));
}
