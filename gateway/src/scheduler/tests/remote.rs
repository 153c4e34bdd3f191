//! The same calls over gRPC.

use tokio::net::TcpListener;

use super::*;

/// Serves until the tasks are shut down.
async fn serve(rig: &Rig) -> (String, JoinSet<()>) {
    let listener = TcpListener::bind("127.0.0.9:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let serving = super::super::grpc::serve(rig.scheduler.clone(), listener, key());
    (url, JoinSet::from_iter([async { serving.await.unwrap() }]))
}

#[tokio::test]
async fn answers_and_refusals_cross_the_wire_whole() {
    let (a, b) = (node("a", 2).await, mortal("b", 2).await);
    let rig = Rig::new(&[&a, &b]);
    let (url, _serving) = serve(&rig).await;
    let remote = Scheduler::remote(&[url], key()).unwrap();
    assert_eq!(remote.nodes().await.unwrap(), rig.fleet.nodes());
    assert_eq!(remote.lookup(&id(1), None).await, Err(SchedulerError::NotFound));
    let placement = remote.schedule(Want { count: 4, prefer: Some("b".into()), ..one() }).await.unwrap();
    let shares: Vec<_> = placement.shares.iter().map(|share| (&share.to, share.count)).collect();
    assert_eq!(shares, [(b.address(), 2), (a.address(), 2)]);
    remote.settle(placement.reservation, vec![(id(1), a.address().clone())]);
    assert_eq!(chosen(remote.schedule(Want { count: 2, ..one() }).await), Ok("b".into()));
    assert_eq!(rig.fleet.owner(&id(1)).as_ref(), Some(a.address()));
    let foreign = Want { platform: Some("other".into()), ..one() };
    let (too_many, foreign) =
        tokio::join!(remote.schedule(Want { count: 5, ..one() }), remote.schedule(foreign));
    assert_eq!(
        [too_many, foreign].map(chosen),
        [Err(SchedulerError::NoRoom), Err(SchedulerError::NoCompatibleNode)]
    );
    b.stop().await;
    assert_eq!(remote.lookup(&id(2), None).await, unreachable("b"));
}

#[tokio::test]
async fn wrong_key_is_refused() {
    let rig = Rig::new(&[]);
    let (url, _serving) = serve(&rig).await;
    let remote = Scheduler::remote(&[url], "w".repeat(32).parse().unwrap()).unwrap();
    let error = remote.nodes().await.unwrap_err().to_string();
    assert!(error.contains("the cluster key is missing or wrong"), "{error}");
}

#[tokio::test]
async fn client_fails_over_and_its_bindings_outlast_every_scheduler() {
    let a = node("a", 9).await;
    a.change(vec![id(1), id(2), id(3)], vec![]);
    let rigs = [Rig::new(&[&a]), Rig::new(&[&a])];
    let ((first, mut serving_first), (second, mut serving_second)) =
        (serve(&rigs[0]).await, serve(&rigs[1]).await);
    let remote = Scheduler::remote(&[first, second], key()).unwrap();
    let via = async || remote.schedule(one()).await.map(|it| it.reservation.via);
    assert_eq!((remote.lookup(&id(1), None).await.as_ref(), via().await), (Ok(a.address()), Ok(0)));
    serving_first.shutdown().await;
    while via().await == Ok(0) {}
    assert_eq!((remote.lookup(&id(2), None).await.as_ref(), via().await), (Ok(a.address()), Ok(1)));
    serving_second.shutdown().await;
    while remote.nodes().await.is_ok() {}
    assert!(matches!(remote.lookup(&id(3), None).await, Err(SchedulerError::Unavailable(_))));
    assert!(matches!(remote.lookup(&id(1), Some("a")).await, Err(SchedulerError::Unavailable(_))));
    for sandbox in [id(1), id(2)] {
        assert_eq!(remote.lookup(&sandbox, None).await.as_ref(), Ok(a.address()));
    }
}

#[tokio::test]
async fn url_that_cannot_be_used_is_refused_by_name() {
    for url in ["", "scheduler:9090", "https://scheduler", "http://scheduler/path", "http://me@scheduler"] {
        let error = Scheduler::remote(&[url.into()], key()).err().unwrap().to_string();
        assert!(error.starts_with(&format!("{url:?}")), "{error}");
    }
}
