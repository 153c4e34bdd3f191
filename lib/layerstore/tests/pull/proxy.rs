//! An HTTP proxy that wants a login. Only it can reach `registry.test`, which is on loopback.

use std::{
    io::{self, BufRead, BufReader, Write},
    net::{Shutdown, TcpListener, TcpStream},
    thread,
};

/// Returns its `host:port`. The login is `user:secret`.
pub(crate) fn start() -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let host = listener.local_addr().unwrap().to_string();
    thread::spawn(move || listener.incoming().flatten().for_each(|it| drop(thread::spawn(|| serve(it)))));
    host
}

fn serve(mut client: TcpStream) -> io::Result<()> {
    let mut input = BufReader::new(client.try_clone()?);
    let head: Vec<_> = (&mut input).lines().map_while(Result::ok).take_while(|it| !it.is_empty()).collect();
    let is_login = |line: &String| line.to_lowercase().starts_with("proxy-authorization:");
    if !head.iter().any(|line| is_login(line) && line.ends_with(crate::faults::BASIC)) {
        return client.write_all(b"HTTP/1.1 407 X\r\nConnection: close\r\nContent-Length: 0\r\n\r\n");
    }
    let (method, target) = head[0].split_once(' ').unwrap();
    let rest = target.trim_start_matches("http://").strip_prefix("registry.test:").unwrap();
    let (port, rest) = rest.split_at(rest.find(['/', ' ']).unwrap());
    let mut server = TcpStream::connect(("127.0.0.1", port.parse().unwrap()))?;
    if method == "CONNECT" {
        client.write_all(b"HTTP/1.1 200 X\r\n\r\n")?;
    } else {
        let headers: String =
            head[1..].iter().filter(|it| !is_login(it)).map(|it| format!("{it}\r\n")).collect();
        write!(server, "{method} {rest}\r\n{headers}Connection: close\r\n\r\n")?;
    }
    let mut output = server.try_clone()?;
    thread::spawn(move || io::copy(&mut input, &mut output).and(output.shutdown(Shutdown::Write)));
    io::copy(&mut server, &mut client).and(client.shutdown(Shutdown::Write))
}
