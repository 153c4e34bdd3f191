//! Tokens, redirects, and registries that fail.

use std::time::{Duration, Instant};

use PullErrorKind::*;
use serde_json::json;

use crate::{layout::*, mock::*, *};

/// `user:secret`.
pub(crate) const BASIC: &str = "Basic dXNlcjpzZWNyZXQ=";

/// A registry with the image `v`, and the digest of its one layer.
fn serving() -> (Layout, Mock, String) {
    let (layout, tar) = (Layout::new(), tar(&[("file", &noise(100_000, 1))]));
    layout.tag("v", layout.image(std::slice::from_ref(&tar)));
    let mock = Mock::new(&layout);
    (layout, mock, digest(&tar))
}

/// Wants a token, which it gives to those whom `may` approves, and takes `uses` times.
fn want_tokens(mock: &Mock, uses: u32, may: impl Fn(&Request) -> bool + Send + 'static) {
    let challenge = format!(r#"Bearer realm="http://{}/token",service="a&b""#, mock.host);
    let (mut serial, mut left) = (0, 0);
    mock.hook(move |request, reply| {
        if request.path.starts_with("/token") {
            (serial, left) = (serial + 1, uses);
            let token = json!({"access_token": format!("t{serial}")}).to_string();
            if may(request) { Reply::new(200, token) } else { Reply::new(401, "") }
        } else if left > 0 && request.header("authorization") == format!("Bearer t{serial}") {
            left -= 1;
            reply
        } else {
            Reply::new(401, "{}").with("WWW-Authenticate", &challenge)
        }
    });
}

#[tokio::test]
async fn one_token_and_one_connection_serve_many_pulls() {
    let (_layout, mock, _) = serving();
    want_tokens(&mock, 100, |_| true);
    let node = Node::new();
    for _ in 0..10 {
        node.pull(&named(mock.name("v"))).await;
    }
    let paths: Vec<_> = mock.requests("/token").into_iter().map(|it| it.path).collect();
    assert_eq!(paths, ["/token?service=a%26b&scope=repository%3Ateam%2Fimage%3Apull"]);
    // A request may set out just before the last one's connection is free.
    assert!(mock.connections() <= 4, "{}", mock.connections());
}

#[tokio::test]
async fn a_token_that_stops_working_is_replaced_and_a_login_serves_only_its_own_pull() {
    let (_layout, mock, _) = serving();
    want_tokens(&mock, 2, |request| request.header("authorization") == BASIC);
    let node = Node::new();
    node.pull(&with_login(&mock.name("v"), "user", "secret")).await;
    assert!(mock.requests("/token").len() > 1);
    want_tokens(&mock, 100, |request| request.header("authorization") == BASIC);
    node.pull(&with_login(&mock.name("v"), "user", "secret")).await;
    node.refuses(&named(mock.name("v")), Denied, "login").await;
    let source = with_login(&mock.name("v"), "user", "mistaken");
    assert!(!(node.refuses(&source, Denied, "401").await + &format!("{source:?}")).contains("mistaken"));
}

#[tokio::test]
async fn an_identity_token_is_exchanged_for_an_access_token() {
    let (layout, mock, _) = serving();
    want_tokens(&mock, 100, |it| {
        it.body.contains("grant_type=refresh_token") && it.body.contains("token=a%2Bb")
    });
    let config = layout.0.path().join("config.json");
    let node = Node::with(|it| it.docker_config = Some(config.clone()));
    node.refuses(&named(mock.name("v")), Denied, "401").await;
    fs::write(&config, json!({"auths": {&mock.host: {"identitytoken": "a+b"}}}).to_string()).unwrap();
    node.pull(&named(mock.name("v"))).await;
}

#[tokio::test]
async fn a_host_that_is_redirected_to_never_sees_the_login_even_if_it_asks() {
    let (layout, mock, _) = serving();
    let store = Mock::new(&layout);
    let host = store.host.clone();
    mock.hook(move |request, reply| match request.header("authorization") {
        BASIC if request.path.contains("/blobs/") => {
            Reply::new(307, "").with("Location", format!("http://{host}{}", request.path))
        }
        BASIC => reply,
        _ => Reply::new(401, "").with("WWW-Authenticate", "Basic realm=r"),
    });
    let source = with_login(&mock.name("v"), "user", "secret");
    Node::new().pull(&source).await;
    let challenge = format!(r#"Bearer realm="http://{}/token""#, store.host);
    store.hook(move |_, _| Reply::new(401, "").with("WWW-Authenticate", &challenge));
    Node::new().refuses(&source, Denied, "401").await;
    let seen = store.requests("");
    assert!(seen.len() == 3 && seen.iter().all(|it| it.header("authorization").is_empty()), "{seen:?}");
}

#[tokio::test]
async fn a_redirect_is_remembered_until_it_stops_working() {
    let layout = Layout::new();
    let blob = layout.native_blob(&noise(1 << 20, 1));
    let id = blob["digest"].as_str().unwrap().to_owned();
    layout.tag("v", layout.manifest(&config(&[]), &[blob]));
    let (mock, store) = (Mock::new(&layout), Mock::new(&layout));
    let host = store.host.clone();
    mock.hook(move |request, reply| match request.header("range") {
        "" => reply,
        _ => Reply::new(302, "").with("Location", format!("http://{host}{}", request.path)),
    });
    Node::new().pull(&named(mock.name("v"))).await;
    assert!(mock.requests(&id).len() == 1 && store.requests(&id).len() > 1);

    let mut count = 0;
    store.hook(move |_, reply| {
        count += 1;
        if count == 2 { Reply::new(403, "expired") } else { reply }
    });
    Node::new().pull(&named(mock.name("v"))).await;
    assert_eq!(mock.requests(&id).len(), 3);
}

#[tokio::test]
async fn a_busy_registry_is_given_the_time_that_it_asks_for_within_reason() {
    let (_layout, mock, _) = serving();
    let mut failures = vec![Reply::new(503, ""), Reply::new(429, "").with("Retry-After", "1")];
    mock.hook(move |_, reply| failures.pop().unwrap_or(reply));
    let (node, start) = (Node::new(), Instant::now());
    node.pull(&named(mock.name("v"))).await;
    assert!(start.elapsed() >= Duration::from_secs(1));
    mock.hook(|_, _| Reply::new(429, "").with("Retry-After", u64::MAX.to_string()));
    Node::new().refuses(&named(mock.name("v")), Unreachable, "try again in").await;
}

#[tokio::test]
async fn an_outage_of_more_than_a_few_attempts_is_waited_out() {
    let (_layout, mock, _) = serving();
    let mut failures = 0..6;
    mock.hook(move |_, reply| failures.next().map_or(reply, |_| Reply::new(503, "")));
    Node::new().pull(&named(mock.name("v"))).await;
}

#[tokio::test]
async fn a_reader_that_asks_again_by_itself_gives_up_sooner() {
    let (_layout, mock, layer) = serving();
    mock.hook(|_, _| Reply::new(500, r#"{"errors": [{"message": "out of \u001bluck"}]}"#));
    let client = aenv_oci::registry::Client::new(RegistrySettings::default()).unwrap().briefly();
    let read = client.read_range(&format!("{}/team/image", mock.host), layer.parse().unwrap(), 0..1).await;
    assert!(read.is_err_and(|error| !error.is_permanent() && error.to_string().contains("out of luck")));
    assert_eq!(mock.requests("").len(), 6);
}

#[tokio::test]
async fn a_download_that_is_cut_goes_on_from_where_it_was() {
    let (_layout, mock, layer) = serving();
    mock.hook(|_, reply| Reply { cut: (reply.body.len() > 40_000).then_some(40_000), ..reply });
    Node::new().pull(&named(mock.name("v"))).await;
    let ranges: Vec<_> = mock.requests(&layer).iter().map(|it| it.header("range").to_owned()).collect();
    assert_eq!(ranges, ["bytes=0-101887", "bytes=40000-101887", "bytes=80000-101887"]);
}

#[tokio::test]
async fn ranges_that_are_ignored_wrong_or_empty_still_give_the_right_bytes() {
    let layout = Layout::new();
    let blob = layout.native_blob(&noise(1 << 20, 1));
    let whole = fs::read(layout.path_of(&blob)).unwrap();
    layout.tag("v", layout.manifest(&config(&[]), &[blob]));
    let mock = Mock::new(&layout);
    let mut faults = vec![Reply::new(200, ""), Reply::new(206, [0; 9]).with("Content-Range", "bytes 1-9/99")];
    mock.hook(move |request, reply| match request.header("range") {
        "" => reply,
        _ => faults.pop().unwrap_or_else(|| Reply::new(200, &*whole)),
    });
    assert_eq!(Node::new().pull(&named(mock.name("v"))).await.disk_bytes, DISK_BYTES);
}

#[tokio::test]
async fn wrong_bytes_are_fetched_again_and_never_cached() {
    let (_layout, mock, layer) = serving();
    let corrupt = |part: &str, mut times: u32| {
        let part = part.to_owned();
        mock.hook(move |request, mut reply| {
            if request.path.contains(&part) && times > 0 {
                times -= 1;
                reply.body[20] ^= 1;
            }
            reply
        });
    };
    let node = Node::new();
    for part in ["/manifests/v", "/blobs/", &layer] {
        corrupt(part, 100);
        node.refuses(&named(mock.name("v")), Invalid, "is damaged").await;
        assert_eq!((node.count("entries"), node.count("scratch")), (0, 0));
    }
    corrupt(&layer, 1);
    node.pull(&named(mock.name("v"))).await;
}

#[tokio::test]
async fn endless_redirects_and_oversized_manifests_are_refused() {
    let ((_layout, mock, _), node) = (serving(), Node::new());
    mock.hook(|request, _| Reply::new(302, "").with("Location", &request.path));
    node.refuses(&named(mock.name("v")), Invalid, "redirects more than").await;
    mock.hook(|_, _| Reply::new(200, vec![b' '; 5 << 20]));
    node.refuses(&named(mock.name("v")), Invalid, "larger than").await;
}

#[tokio::test]
async fn a_bare_name_is_sought_in_order_and_only_where_allowed() {
    let ((_layout, mock, _), empty) = (serving(), Mock::new(&Layout::new()));
    let search = vec![format!("{}/team", empty.host), format!("{}/team", mock.host)];
    let node = Node::with(|it| it.search = search.clone());
    assert!(
        node.pull(&named("image:v")).await.name.starts_with(&format!("{}/team/image@sha256:", mock.host))
    );
    node.refuses(&named("image:absent"), NotFound, "image:absent does not exist").await;

    let asked = mock.requests("").len();
    node.refuses(&with_login("image:v", "user", "secret"), NotFound, &empty.host).await;
    let node = Node::with(|it| it.allowed = Some(vec![empty.host.clone()]));
    node.refuses(&named(mock.name("v")), Denied, "not among the registries").await;
    assert_eq!(mock.requests("").len(), asked);
}

#[tokio::test]
async fn a_gateways_error_does_not_settle_that_a_registry_speaks_plain_http() {
    let (_layout, mock, _) = serving();
    let mut failures = vec![Reply::new(502, "")];
    mock.hook(move |_, reply| failures.pop().unwrap_or(reply));
    Node::new().pull(&named(mock.name("v"))).await;
    assert_eq!(mock.handshakes(), 2);
}
