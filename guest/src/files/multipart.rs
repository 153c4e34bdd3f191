//! A blocking reader of `multipart/form-data` whose memory is bounded whatever it is sent.
//!
//! File names are passed on whole: E2B's clients put a path there.

use std::io::{self, BufRead, ErrorKind, Read};

use bytes::{Buf, BytesMut};
use memchr::memmem::Finder;

/// Room for the longest path, escaped.
const MAX_HEAD_LEN: usize = 32 << 10;
const MAX_HEADERS: usize = 32;
/// RFC 2046 allows 70, and some clients go a little further.
const MAX_BOUNDARY_LEN: usize = 256;

pub(super) struct Part {
    pub(super) name: String,
    pub(super) filename: Option<String>,
}

/// How a client writes a file's name between quotes. Nothing declares it, but the boundary tells.
///
/// Neither escapes `%`, so a name that really holds `%22` cannot be told from one with a quote.
#[derive(Clone, Copy)]
enum Quoting {
    /// HTML's, of browsers, Node, Bun, Deno and curl, whose boundaries start with a dash: `%22`, `%0A`
    /// and `%0D`, with backslashes left bare.
    Html,
    /// That of httpx and Go: a backslash before `\` or `"`, and `%XX` for `"` or any control character.
    Backslash,
}

/// Reads as the content of the current part.
pub(super) struct Multipart<R> {
    source: R,
    delimiter: Finder<'static>,
    quoting: Quoting,
    buffer: BytesMut,
}

impl<R: BufRead> Multipart<R> {
    pub(super) fn new(source: R, boundary: &str) -> io::Result<Self> {
        if boundary.is_empty() || boundary.len() > MAX_BOUNDARY_LEN {
            return Err(malformed(format!("Content-Type needs a boundary of 1 to {MAX_BOUNDARY_LEN} bytes")));
        }
        let delimiter = Finder::new(&format!("\r\n--{boundary}")).into_owned();
        let quoting = if boundary.starts_with('-') { Quoting::Html } else { Quoting::Backslash };
        // With this line break, the first delimiter looks like the others.
        Ok(Self { source, delimiter, quoting, buffer: BytesMut::from("\r\n") })
    }

    /// Skips what is left of the current part, and reads the headers of the next.
    pub(super) fn next_part(&mut self) -> io::Result<Option<Part>> {
        io::copy(self, &mut io::sink())?;
        self.buffer.advance(self.delimiter.needle().len());
        loop {
            if self.buffer.starts_with(b"--") {
                // Reading to the end verifies a gzip checksum.
                io::copy(&mut self.source, &mut io::sink())?;
                return Ok(None);
            }
            let head = &self.buffer[..self.buffer.len().min(MAX_HEAD_LEN)];
            if let Some((len, part)) = parse_head(head, self.quoting)? {
                self.buffer.advance(len);
                return Ok(Some(part));
            }
            if self.buffer.len() >= MAX_HEAD_LEN {
                return Err(malformed(format!(
                    "a part's headers are over the limit of {MAX_HEAD_LEN} bytes"
                )));
            }
            self.read_more()?;
        }
    }

    fn read_more(&mut self) -> io::Result<()> {
        let piece = self.source.fill_buf()?;
        if piece.is_empty() {
            return Err(malformed("the form ends before its closing boundary"));
        }
        self.buffer.extend_from_slice(piece);
        let len = piece.len();
        self.source.consume(len);
        Ok(())
    }
}

impl<R: BufRead> BufRead for Multipart<R> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        loop {
            if let Some(end) = self.delimiter.find(&self.buffer) {
                return Ok(&self.buffer[..end]);
            }
            // The tail may be the start of a delimiter.
            match self.buffer.len().saturating_sub(self.delimiter.needle().len()) {
                0 => self.read_more()?,
                certain => return Ok(&self.buffer[..certain]),
            }
        }
    }

    fn consume(&mut self, len: usize) {
        self.buffer.advance(len);
    }
}

impl<R: BufRead> Read for Multipart<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.fill_buf()?.read(buffer)?;
        self.consume(len);
        Ok(len)
    }
}

/// Parses the rest of a delimiter's line and the headers after it, if all of that has arrived.
fn parse_head(bytes: &[u8], quoting: Quoting) -> io::Result<Option<(usize, Part)>> {
    let Some(line) = memchr::memchr(b'\n', bytes) else { return Ok(None) };
    if !bytes[..line].trim_ascii().is_empty() {
        return Err(malformed("the boundary occurs inside a part"));
    }
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let parsed = httparse::parse_headers(&bytes[line + 1..], &mut headers)
        .map_err(|error| malformed(format!("a part has malformed headers: {error}")))?;
    let httparse::Status::Complete((len, headers)) = parsed else { return Ok(None) };
    let disposition = headers
        .iter()
        .find(|header| header.name.eq_ignore_ascii_case("content-disposition"))
        .and_then(|header| str::from_utf8(header.value).ok())
        .ok_or_else(|| malformed("a part has no Content-Disposition in UTF-8"))?;
    let part = Part {
        name: find_parameter(disposition, "name", quoting).unwrap_or_default(),
        filename: find_parameter(disposition, "filename", quoting),
    };
    Ok(Some((line + 1 + len, part)))
}

/// Finds a parameter in a header such as `form-data; name=file; filename="a;b"`.
pub(super) fn parameter(header: &str, wanted: &str) -> Option<String> {
    find_parameter(header, wanted, Quoting::Backslash)
}

fn find_parameter(header: &str, wanted: &str, quoting: Quoting) -> Option<String> {
    let mut rest = header;
    loop {
        let (name, after) = rest.split_once(';')?.1.split_once('=')?;
        let value;
        (value, rest) = match after.trim_start().strip_prefix('"') {
            Some(quoted) => quoting.unquote(quoted)?,
            None => {
                let (token, rest) = after.split_at(after.find(';').unwrap_or(after.len()));
                (token.trim().to_owned(), rest)
            }
        };
        if name.trim().eq_ignore_ascii_case(wanted) {
            return Some(value);
        }
    }
}

impl Quoting {
    /// Splits at the closing quote.
    fn unquote(self, mut text: &str) -> Option<(String, &str)> {
        let mut value = String::new();
        loop {
            if let Some(rest) = text.strip_prefix('"') {
                return Some((value, rest));
            }
            let (next, len) = self.escape(text).or_else(|| text.chars().next().map(|c| (c, c.len_utf8())))?;
            value.push(next);
            text = &text[len..];
        }
    }

    /// The character that `text` starts by escaping, and the length of the escape.
    fn escape(self, text: &str) -> Option<(char, usize)> {
        match (self, text.as_bytes()) {
            (Self::Backslash, [b'\\', next @ (b'\\' | b'"'), ..]) => Some(((*next).into(), 2)),
            // Older curls do escape a quote so.
            (Self::Html, [b'\\', b'"', after, ..]) if *after != b';' => Some(('"', 2)),
            (_, [b'%', b'0'..=b'2', b'0'..=b'9' | b'A'..=b'F', ..]) => {
                let code = u8::from_str_radix(&text[1..3], 16).ok()?;
                let is_escaped = match self {
                    Self::Html => b"\"\r\n".contains(&code),
                    Self::Backslash => matches!(code, b'"' | 0x01..=0x1a | 0x1c..=0x1f),
                };
                is_escaped.then_some((code.into(), 3))
            }
            _ => None,
        }
    }
}

fn malformed(message: impl Into<String>) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, message.into())
}

#[cfg(test)]
mod tests {
    use std::io::BufReader;

    use super::*;

    const FORM: &str = "preamble\r\n--xyz\r\n\
        Content-Disposition: form-data; name=\"file\"; filename=\"/a b/c;\\\"d\\e\"\r\n\r\n\
        one\r\n--xy\r\n\r\n--xyz \r\n\
        content-disposition: form-data; filename=é; name=file\r\n\r\n\
        \r\n--xyz--";

    fn parse(form: &str, piece_len: usize) -> io::Result<Vec<(String, String)>> {
        let mut form = Multipart::new(BufReader::with_capacity(piece_len, form.as_bytes()), "xyz")?;
        let mut files = Vec::new();
        while let Some(part) = form.next_part()? {
            assert_eq!(part.name, "file");
            files.push((part.filename.unwrap(), io::read_to_string(&mut form)?));
        }
        Ok(files)
    }

    #[test]
    fn a_form_reads_the_same_however_it_is_split() {
        let expected = [("/a b/c;\"d\\e".into(), "one\r\n--xy\r\n".into()), ("é".into(), String::new())];
        for piece_len in 1..=FORM.len() {
            assert_eq!(parse(FORM, piece_len).unwrap(), expected);
        }
    }

    #[test]
    fn a_name_is_read_as_its_client_wrote_it() {
        for (quoting, sent, name) in [
            (Quoting::Backslash, r"say %22hi%22%0A%09 a\\\\b\\", "say \"hi\"\n\t a\\\\b\\"),
            (Quoting::Backslash, r#"a\"; b%20%0a%1B%00%"#, "a\"; b%20%0a%1B%00%"),
            (Quoting::Html, r"say %22hi%22%0D%0A%09 a\\b\", "say \"hi\"\r\n%09 a\\\\b\\"),
            (Quoting::Html, r#"old \"curl\".txt"#, "old \"curl\".txt"),
        ] {
            let header = format!("form-data; filename=\"{sent}\"; name=file");
            assert_eq!(find_parameter(&header, "filename", quoting).as_deref(), Some(name));
        }
    }

    #[test]
    fn a_form_cut_off_anywhere_is_an_error() {
        for (len, _) in FORM.char_indices() {
            assert!(parse(&FORM[..len], 7).is_err(), "cut at {len}");
        }
    }

    #[test]
    fn endless_headers_are_refused() {
        let source = BufReader::new(Read::chain(&b"--xyz\r\nA: "[..], io::repeat(b'a')));
        let error = Multipart::new(source, "xyz").unwrap().next_part().err().unwrap();
        assert!(error.to_string().contains("over the limit"), "{error}");
    }
}
