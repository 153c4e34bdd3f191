//! How clients name templates and snapshots: `[aenv/]name[:tag]`.

/// E2B puts a team's name here.
pub const NAMESPACE: &str = "aenv/";
/// The tag that a bare name starts.
pub const DEFAULT_TAG: &str = "default";
/// The most bytes in a name, and in a tag.
pub const LONGEST_PART: usize = 128;

/// The name and the tag, as they are written. A colon before a slash is a registry's port.
pub fn split(text: &str) -> (&str, Option<&str>) {
    let local = text.strip_prefix(NAMESPACE).unwrap_or(text);
    local
        .rsplit_once(':')
        .filter(|(_, tag)| !tag.contains('/'))
        .map_or((local, None), |(name, tag)| (name, Some(tag)))
}

/// The one spelling of a name and its tag, which need not be valid. Docker's names have dots, as SWE-bench's do.
pub fn normalise(text: &str) -> (String, Option<String>) {
    let lowered = text.to_ascii_lowercase();
    let (name, tag) = split(&lowered);
    (name.replace('.', "-"), tag.map(String::from))
}

/// Whether `text` begins with a registry, by Docker's rule for one.
pub fn is_image(text: &str) -> bool {
    text.split_once('/').is_some_and(|(first, _)| first.contains(['.', ':']) || first == "localhost")
}

/// Escapes the slash in a path's `aenv/NAME:TAG`, so that it is one segment.
pub fn escape_namespace<B>(request: &mut http::Request<B>) {
    let routes = ["/templates/", "/v2/templates/", "/aenv/templates/", "/templates/aliases/", "/snapshots/"];
    let path = request.uri().path_and_query().map_or("", |it| it.as_str());
    let found = routes.into_iter().find_map(|it| Some((it, path.strip_prefix(it)?.strip_prefix(NAMESPACE)?)));
    let Some((route, rest)) = found else { return };
    // These are the routes of a template that is itself called `aenv`.
    let is_route = route.ends_with("/templates/")
        && matches!(rest.split(['/', '?']).next(), Some("tags" | "builds" | "files" | "push"));
    if (request.method() == "DELETE" || !is_route)
        && let Ok(uri) = format!("{route}aenv%2F{rest}").parse()
    {
        *request.uri_mut() = uri;
    }
}
