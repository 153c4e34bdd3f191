//! Calls to the API, which go to the node.

use std::time::Duration;

use aenv_protocol::api::{ApiError, RESTARTING, routes::Operation};
use axum::{body::Body, response::IntoResponse};
use http::{HeaderValue, Request, Response};
use hyper::body::Incoming;

use crate::{
    clients::Client,
    link,
    node::{Node, Unanswered},
};

/// These ask how the node is, so they are told soon that it is away. A gateway takes a slow answer to the last for
/// a host that has vanished. The others wait out an ordinary takeover.
const IMPATIENT: [(Operation, Duration); 3] = [
    (Operation::Health, Duration::from_secs(4)),
    (Operation::Scrape, Duration::from_secs(4)),
    (Operation::GetStatus, Duration::from_millis(500)),
];

pub(crate) async fn forward(node: &Node, request: Request<Incoming>, client: Client) -> Response<Body> {
    let (mut head, body) = request.into_parts();
    let impatient = IMPATIENT.iter().find(|(operation, _)| operation.row().path == head.uri.path());
    let (patience, is_safe) = (impatient.map_or(node.patience, |it| it.1), head.method.is_safe());
    aenv_proxy::strip_hop_by_hop(&mut head.headers, false);
    if client.tls {
        head.headers.insert("x-forwarded-proto", HeaderValue::from_static("https"));
    }
    link::address_call(&mut head, client.address);
    let error = match node.send(head, Body::new(body), patience).await {
        Ok(response) => return response,
        Err(Unanswered::Broken(cause)) => ApiError::invalid(format!("the request broke off: {cause}")),
        Err(Unanswered::Away { may_have_acted: true }) if !is_safe => {
            ApiError::outcome_unknown("the node went down, and may have carried out the request")
        }
        Err(Unanswered::Away { .. }) if node.is_awaited() => {
            ApiError::unavailable("the node is restarting").coded(RESTARTING)
        }
        Err(Unanswered::Away { .. }) => ApiError::unreachable("the node is down or stopping"),
        Err(Unanswered::TooLarge) => ApiError::unreachable(
            "the node went down while it read the request, which is too large to keep: send it again",
        ),
    };
    error.into_response()
}
