//! The router that a node and a gateway both make of the route table.

use axum::{
    Router,
    handler::Handler,
    routing::{MethodFilter, MethodRouter, any, on},
};
use http::{HeaderMap, Method, StatusCode, Uri, uri::Authority};

use super::{
    API_KEY_HEADER, ApiError, Result,
    routes::{Access, Operation, REFUSED, Route},
};

/// `handler` gives nothing for a route that is not served.
pub fn routes<S: Clone + Send + Sync + 'static>(
    handler: impl Fn(Operation) -> Option<MethodRouter<S>>,
) -> impl Iterator<Item = (&'static str, Access, MethodRouter<S>)> {
    let served =
        Operation::ALL.iter().filter_map(move |it| Some((it.row().path, it.row().access, handler(*it)?)));
    let refused = REFUSED.map(|(path, access, feature)| {
        (path, access, any(async move || ApiError::invalid(format!("aenv does not support {feature}"))))
    });
    served.chain(refused)
}

/// Gives the errors that axum itself would make the API's shape.
pub fn with_fallbacks<S: Clone + Send + Sync + 'static>(router: Router<S>) -> Router<S> {
    router
        .fallback(async |uri: Uri| ApiError::not_found(format!("there is no route {}", uri.path())))
        .method_not_allowed_fallback(async |method: Method, uri: Uri| {
            ApiError::new(StatusCode::METHOD_NOT_ALLOWED, format!("{} does not take {method}", uri.path()))
        })
}

/// The name of the request's API key, which `name_of` looks up.
pub fn authenticate<T>(headers: &HeaderMap, name_of: impl FnOnce(&[u8]) -> Option<T>) -> Result<T> {
    let key = headers.get(API_KEY_HEADER);
    let key = key.ok_or_else(|| ApiError::unauthorized("the request has no X-API-Key header"))?;
    name_of(key.as_bytes()).ok_or_else(|| ApiError::unauthorized("the API key is wrong"))
}

/// The server's URL: `configured`, or else as this client has it.
pub fn own_url(configured: &Option<String>, uri: &Uri, headers: &HeaderMap) -> Result<String> {
    if let Some(url) = configured {
        return Ok(url.trim_end_matches('/').into());
    }
    let host = own_host(headers).or(uri.authority().cloned());
    let host = host.ok_or_else(|| ApiError::invalid("the request has no valid Host"))?;
    let is_tls = first(headers, "x-forwarded-proto").or(uri.scheme_str()) == Some("https");
    Ok(format!("{}://{host}", if is_tls { "https" } else { "http" }))
}

/// The host and port that the client asked for, before any proxy.
pub fn own_host(headers: &HeaderMap) -> Option<Authority> {
    first(headers, "x-forwarded-host").or(first(headers, "host"))?.parse().ok()
}

fn first<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    Some(headers.get(name)?.to_str().ok()?.split(',').next()?.trim())
}

/// Serves a route with a handler that takes its input last, and gives its reply. Any other does not compile.
pub fn serve<R: Route, Args: 'static, Shape, S: Clone + Send + Sync + 'static>(
    _: R,
    handler: impl Handler<Args, S> + Serves<R::Input, R::Reply, Shape>,
) -> MethodRouter<S> {
    on(method(R::OPERATION), handler)
}

pub fn method(operation: Operation) -> MethodFilter {
    operation.row().method.try_into().expect("the table has standard methods")
}

/// A function from some extractors and `Input` to `Reply`. `Shape` only tells the implementations apart.
pub trait Serves<Input, Reply, Shape> {}

macro_rules! serves {
    ($(($($part:ident),*))*) => {$(
        impl<F, Work, Input, Reply, $($part),*> Serves<Input, Reply, (Input, ($($part,)*))> for F
        where
            F: FnOnce($($part,)* Input) -> Work,
            Work: Future<Output = Result<Reply>>,
        {}

        impl<F, Work, Reply, $($part),*> Serves<(), Reply, [($($part,)*); 0]> for F
        where
            F: FnOnce($($part),*) -> Work,
            Work: Future<Output = Result<Reply>>,
        {}
    )*};
}

serves!((A)(A, B)(A, B, C)(A, B, C, D)(A, B, C, D, E)(A, B, C, D, E, G));
