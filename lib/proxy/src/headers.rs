//! What a request's headers gain and lose on the way to a guest.

use std::net::IpAddr;

use http::{HeaderMap, HeaderValue, Request, Uri, Version, header, uri::Authority};

/// The header that opens the ports of a sandbox without public traffic.
pub const TRAFFIC_TOKEN: &str = "e2b-traffic-access-token";

const HOP_BY_HOP: [&str; 6] =
    ["connection", "keep-alive", "proxy-authorization", "proxy-connection", "te", "upgrade"];

/// Gives a request the headers that it would have in HTTP/1.1: a `Host`, and a single `Cookie`.
pub fn as_http1<B>(request: &mut Request<B>) {
    if let Some(host) = request.uri().authority().and_then(|authority| authority.as_str().parse().ok()) {
        request.headers_mut().insert(header::HOST, host);
    }
    if request.version() == Version::HTTP_2 {
        let crumbs: Vec<_> =
            request.headers().get_all(header::COOKIE).iter().map(|it| it.as_bytes()).collect();
        if let (2.., Ok(cookie)) = (crumbs.len(), HeaderValue::from_bytes(&crumbs.join(&b"; "[..]))) {
            request.headers_mut().insert(header::COOKIE, cookie);
        }
    }
}

/// The `x-forwarded-*` headers of a request that `client` sent for `uri`.
pub fn forwarded<B>(request: &Request<B>, uri: &Uri, client: IpAddr, tls: bool) -> HeaderMap {
    let sent = request.headers();
    let client = client.to_canonical().to_string();
    let earlier = sent.get_all("x-forwarded-for").iter().filter_map(|hops| hops.to_str().ok());
    let hops = earlier.chain([client.as_str()]).collect::<Vec<_>>().join(", ");
    // Another proxy may have ended TLS. A client that only claims so misleads nobody else.
    let tls = tls || sent.get("x-forwarded-proto").is_some_and(|proto| proto == "https");
    let mut headers = HeaderMap::new();
    for (name, value) in [
        ("x-forwarded-for", hops.as_bytes()),
        ("x-forwarded-host", sent.get(header::HOST).map_or(&[][..], HeaderValue::as_bytes)),
        ("x-forwarded-method", request.method().as_str().as_bytes()),
        ("x-forwarded-proto", if tls { b"https" } else { b"http" }),
        ("x-forwarded-uri", uri.path_and_query().map_or("/", |path| path.as_str()).as_bytes()),
    ] {
        headers.insert(name, HeaderValue::from_bytes(value).unwrap_or(HeaderValue::from_static("")));
    }
    headers
}

/// The `Host` that a mask gives a request for `port`, if that is a host.
pub fn masked(mask: &str, port: u16) -> Option<HeaderValue> {
    let host = mask.replace("${PORT}", &port.to_string());
    let authority: Authority = host.parse().ok()?;
    let is_host_and_port = match authority.port() {
        Some(port) => host == format!("{}:{}", authority.host(), port.as_str()),
        None => host == authority.host(),
    };
    host.parse().ok().filter(|_| is_host_and_port && !authority.host().is_empty())
}

/// Removes the headers that belong to one connection. An upgrade keeps those that ask for it.
pub fn strip_hop_by_hop(headers: &mut HeaderMap, upgrading: bool) {
    let protocol = headers.get(header::UPGRADE).filter(|_| upgrading).cloned();
    let listed = headers.get_all(header::CONNECTION).iter().filter_map(|value| value.to_str().ok());
    let listed: Vec<_> =
        listed.flat_map(|value| value.split(',')).map(|name| name.trim().to_owned()).collect();
    for name in listed.iter().map(String::as_str).chain(HOP_BY_HOP) {
        headers.remove(name);
    }
    if let Some(protocol) = protocol {
        headers.insert(header::CONNECTION, HeaderValue::from_static("upgrade"));
        headers.insert(header::UPGRADE, protocol);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn http2_request_gains_a_host_and_its_cookies_are_joined() {
        let request = Request::get("https://a.example:8443/").version(Version::HTTP_2);
        let mut request = request.header("cookie", "a=1").header("cookie", "b=2").body(()).unwrap();
        as_http1(&mut request);
        assert_eq!(request.headers()["host"], "a.example:8443");
        assert_eq!(Vec::from_iter(request.headers().get_all("cookie")), ["a=1; b=2"]);
    }
}
