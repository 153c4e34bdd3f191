//! The name that a connection asks for: TLS's server name, or HTTP's `Host`.

use std::task::Poll;

use tokio::io::{AsyncRead, AsyncReadExt};

use super::policy::Name;

const LONGEST: usize = 64 << 10;
/// Each read parses all that came before, so a guest may not send a byte at a time.
const MOST_READS: usize = 64;
const MOST_HEADERS: usize = 256;

/// Returns the name, and all that was read to find it.
pub(crate) async fn read(stream: &mut (impl AsyncRead + Unpin), is_tls: bool) -> Option<(Name, Vec<u8>)> {
    let (mut bytes, mut chunk) = (Vec::new(), vec![0; 4096]);
    for _ in 0..MOST_READS {
        (bytes.len() < LONGEST).then_some(())?;
        let length = stream.read(&mut chunk).await.ok().filter(|&length| length > 0)?;
        bytes.extend(&chunk[..length]);
        if let Poll::Ready(name) = if is_tls { server_name(&bytes) } else { host(&bytes) } {
            return Some((name?, bytes));
        }
    }
    None
}

fn server_name(mut bytes: &[u8]) -> Poll<Option<Name>> {
    let mut acceptor = rustls::server::Acceptor::default();
    while !bytes.is_empty() {
        match acceptor.read_tls(&mut bytes).ok().and_then(|_| acceptor.accept().ok()) {
            Some(None) => {}
            Some(Some(hello)) => {
                return Poll::Ready(hello.client_hello().server_name().and_then(Name::parse));
            }
            None => return Poll::Ready(None),
        }
    }
    Poll::Pending
}

fn host(bytes: &[u8]) -> Poll<Option<Name>> {
    let mut headers = [httparse::EMPTY_HEADER; MOST_HEADERS];
    let mut request = httparse::Request::new(&mut headers);
    match request.parse(bytes) {
        Ok(httparse::Status::Partial) => return Poll::Pending,
        // A server believes a whole URL, or a `CONNECT`'s target, over the header.
        Ok(_) if request.path.is_some_and(|path| path.starts_with('/') || path == "*") => {}
        _ => return Poll::Ready(None),
    }
    let mut hosts = request.headers.iter().filter(|header| header.name.eq_ignore_ascii_case("host"));
    let only = hosts.next().filter(|_| hosts.next().is_none()).and_then(|it| str::from_utf8(it.value).ok());
    Poll::Ready(only.and_then(|host| Name::parse(host.strip_suffix(":80").unwrap_or(host))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn host_is_read_across_segments_and_refused_when_it_is_ambiguous() {
        let name = async |text: &str| {
            let (first, second) = text.as_bytes().split_at(20);
            read(&mut first.chain(second), false).await.map(|(name, _)| name)
        };
        assert_eq!(name("GET / HTTP/1.1\r\nhOST: A.test:80\r\n\r\n").await, Name::parse("a.test"));
        let (mut guest, mut node) = tokio::io::duplex(1);
        let dribbled = format!("GET /{} HTTP/1.1\r\nHost: a.test\r\n\r\n", "a".repeat(MOST_READS));
        tokio::spawn(
            async move { tokio::io::AsyncWriteExt::write_all(&mut guest, dribbled.as_bytes()).await },
        );
        assert_eq!(read(&mut node, false).await, None);
        for bad in [
            "GET / HTTP/1.1\r\nHost: a.test\r\nHost: b.test\r\n\r\n",
            "GET http://b.test/ HTTP/1.1\r\nHost: a.test\r\n\r\n",
            "GET / HTTP/1.1\r\nHost: a.test:80@b.test\r\n\r\n",
            "GET / HTTP/1.0\r\nAccept: */*\r\n\r\n",
            &format!("GET / HTTP/1.1\r\nHost: a.test\r\nLong: {}\r\n\r\n", "a".repeat(2 * LONGEST)),
        ] {
            assert_eq!(name(bad).await, None);
        }
    }
}
