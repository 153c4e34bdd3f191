//! What a pull costs of Docker Hub's quota, what it does in an outage, and whom the cache serves.

use std::sync::mpsc;

use PullErrorKind::*;
use futures_util::future::join_all;
use serde_json::json;

use crate::{faults::BASIC, layout::*, mock::*, *};

/// An index, as Docker Hub has for most tags. Returns its digest.
fn publish(layout: &Layout, content: &str) -> String {
    layout.tag("v", layout.index(&[layout.image(&[layer(content)])]))["digest"].as_str().unwrap().into()
}

fn serving() -> (Layout, Mock, String) {
    let layout = Layout::new();
    let (digest, mock) = (publish(&layout, "first"), Mock::new(&layout));
    let pinned = format!("{}/team/image@{digest}", mock.host);
    (layout, mock, pinned)
}

/// Docker Hub's rule: a GET of a manifest counts, and a HEAD does not.
fn limit(mock: &Mock, mut left: u32) {
    mock.hook(move |request, reply| match (&*request.method, request.path.contains("/manifests/")) {
        ("GET", true) if left == 0 => refusal(429),
        ("GET", true) => {
            left -= 1;
            reply
        }
        _ => reply,
    });
}

/// With a wait that no pull sits out.
fn refusal(status: u16) -> Reply {
    Reply::new(status, r#"{"errors": [{"message": "pull rate limit"}]}"#).with("Retry-After", "21600")
}

fn want_login(mock: &Mock) {
    mock.hook(|request, reply| match request.header("authorization") {
        BASIC => reply,
        _ => Reply::new(401, "").with("WWW-Authenticate", "Basic realm=r"),
    });
}

#[tokio::test]
async fn a_cached_digest_takes_no_request_and_a_cached_tag_one_head() {
    let ((layout, mock, pinned), mut node) = (serving(), Node::new());
    limit(&mock, 2);
    let first = node.pull(&named(mock.name("v"))).await.layers;
    mock.take_methods();
    for _ in 0..2 {
        assert_eq!(node.pull(&named(&pinned)).await.layers, first);
        assert_eq!(mock.take_methods(), [""; 0]);
        let pulled = node.pull(&named(mock.name("v"))).await;
        assert_eq!(
            (&pulled.layers, pulled.warning, mock.take_methods()),
            (&first, None, vec!["HEAD".into()])
        );
        node.restart();
    }

    publish(&layout, "second");
    node.refuses(&named(mock.name("v")), Unreachable, "pull rate limit").await;
    mock.hook(|_, _| refusal(503));
    node.refuses(&named(mock.name("v")), Unreachable, "503").await;
    limit(&mock, 2);
    assert_eq!(debugfs(&node.pull(&named(mock.name("v"))).await.layers, "cat /second"), "second");
}

#[tokio::test]
async fn a_burst_shares_its_requests() {
    let ((_layout, mock, _), node) = (serving(), Node::new());
    let source = named(mock.name("v"));
    limit(&mock, 2);
    join_all((0..50).map(|_| node.pull(&source))).await;
    assert_eq!(mock.take_methods().iter().filter(|it| *it == "GET").count(), 4);
    join_all((0..50).map(|_| node.pull(&source))).await;
    // The first HEAD may set out before the last pull has begun.
    let methods = mock.take_methods();
    assert!(methods == ["HEAD"] || methods == ["HEAD"; 2], "{methods:?}");
}

#[tokio::test]
async fn a_pull_that_follows_a_push_does_not_share_an_answer_from_before_it() {
    let ((layout, mock, _), node) = (serving(), Node::new());
    let source = named(mock.name("v"));
    node.pull(&source).await;
    let ((arrive, arrived), (release, released)) = (mpsc::channel(), mpsc::channel::<()>());
    mock.hook(move |_, reply| {
        let _ = (arrive.send(()), released.recv());
        reply
    });
    let later = async {
        wait_until("the HEAD has its answer", || arrived.try_recv().is_ok()).await;
        publish(&layout, "second");
        tokio::join!(biased; node.pull(&source), async { drop(release) }).0
    };
    let (_, later) = tokio::join!(node.pull(&source), later);
    assert_eq!(debugfs(&later.layers, "cat /second"), "second");
}

#[tokio::test]
async fn in_an_outage_a_tag_means_what_it_last_did_unless_it_has_been_deleted() {
    let ((_layout, mock, pinned), mut node) = (serving(), Node::new());
    let source = named(mock.name("v"));
    node.pull(&source).await;
    node.restart();
    for status in [429, 503] {
        mock.hook(move |_, _| refusal(status));
        let pulled = node.pull(&source).await;
        let warning = pulled.warning.unwrap();
        assert!(pulled.name == pinned && warning.contains(&pinned) && warning.contains(&status.to_string()));
        assert_eq!(node.pull(&named(&pinned)).await.warning, None);
    }
    mock.hook(|_, _| Reply::new(404, ""));
    node.refuses(&source, NotFound, "does not exist").await;
    mock.hook(|_, _| refusal(503));
    node.refuses(&source, Unreachable, "503").await;
}

#[tokio::test]
async fn an_outage_does_not_change_which_registry_a_name_means() {
    let ((_layout, mock, _), empty) = (serving(), Mock::new(&Layout::new()));
    let node = Node::with(|it| it.search = [&empty, &mock].map(|it| format!("{}/team", it.host)).into());
    empty.hook(|_, _| refusal(503));
    node.pull(&named(mock.name("v"))).await;
    node.refuses(&named("image:v"), Unreachable, &empty.host).await;

    empty.hook(|_, reply| reply);
    let name = node.pull(&named("image:v")).await.name;
    empty.hook(|_, _| refusal(503));
    let pulled = node.pull(&named("image:v")).await;
    assert!(pulled.name == name && pulled.warning.is_some());
}

#[tokio::test]
async fn a_registry_whose_head_tells_nothing_is_asked_with_a_get() {
    let ((layout, mock, _), node) = (serving(), Node::new());
    node.pull(&named(mock.name("v"))).await;
    for (status, content) in [(200, "second"), (405, "third")] {
        mock.hook(move |it, reply| if it.method == "HEAD" { Reply::new(status, "") } else { reply });
        let digest = publish(&layout, content);
        assert!(node.pull(&named(mock.name("v"))).await.name.ends_with(&digest));
    }
}

#[tokio::test]
async fn a_damaged_manifest_is_fetched_again() {
    let ((_layout, mock, pinned), node) = (serving(), Node::new());
    node.pull(&named(mock.name("v"))).await;
    sh(node.dir.path(), "find manifests-v1 -type f -size +100c -exec sed -i s/2/3/ {} +");
    mock.take_methods();
    assert_eq!(node.stages(&named(&pinned)).await, [Stage::Cached]);
    assert_eq!(mock.take_methods(), ["HEAD", "GET", "GET", "GET"]);
}

#[tokio::test]
async fn a_private_image_is_cached_only_for_the_login_that_got_it() {
    let ((_layout, mock, pinned), node) = (serving(), Node::new());
    want_login(&mock);
    node.pull(&with_login(&mock.name("v"), "user", "secret")).await;
    for (is_down, kind, words) in [(false, Denied, "denied"), (true, Unreachable, "503")] {
        if is_down {
            mock.hook(|_, _| refusal(503));
        }
        for name in [&mock.name("v"), &pinned] {
            let others =
                [named(name), with_login(name, "user", "mistaken"), with_login(name, "users", "ecret")];
            let own = with_login(name, "user", "secret");
            tokio::join!(node.pull(&own), join_all(others.iter().map(|it| node.refuses(it, kind, words))));
        }
    }

    // The registry takes the right away.
    mock.hook(|_, _| Reply::new(403, ""));
    for name in [&mock.name("v"), &pinned] {
        node.refuses(&with_login(name, "user", "secret"), Denied, "403").await;
    }
}

#[tokio::test]
async fn what_the_nodes_login_got_goes_with_a_logout() {
    let (layout, mock, pinned) = serving();
    let config = layout.0.path().join("config.json");
    let node = Node::with(|it| it.docker_config = Some(config.clone()));
    want_login(&mock);
    fs::write(&config, json!({"auths": {&mock.host: {"auth": BASIC[6..]}}}).to_string()).unwrap();
    node.pull(&named(mock.name("v"))).await;
    fs::write(&config, "{}").unwrap();
    for name in [pinned, mock.name("v")] {
        node.refuses(&named(name), Denied, "needs a login").await;
    }
}

#[tokio::test]
async fn an_index_does_not_get_another_repositorys_manifest_from_the_cache() {
    let ((layout, mock, _), node, own) = (serving(), Node::new(), Layout::new());
    node.pull(&named(mock.name("v"))).await;
    own.tag("v", own.index(&[layout.image(&[layer("first")])]));
    node.refuses(&named(Mock::new(&own).name("v")), NotFound, "does not exist").await;
}
