//! Symbolic links, followed as if a tree were the root.

use std::io;
use std::path::{Component, Path, PathBuf};

/// As many as Linux follows.
const MOST_LINKS: usize = 40;

/// Where `path` leads, whether or not anything is there. Neither a link nor `..` leaves `root`,
/// which the result begins with.
pub fn follow_links(root: &Path, path: &Path) -> io::Result<PathBuf> {
    let (mut reached, mut rest, mut links) = (PathBuf::new(), path.to_owned(), 0);
    loop {
        let mut components = rest.components();
        let Some(next) = components.next() else { return Ok(root.iter().chain(&reached).collect()) };
        let mut after = components.as_path().to_owned();
        match next {
            Component::RootDir | Component::Prefix(_) => reached.clear(),
            Component::CurDir => {}
            Component::ParentDir => drop(reached.pop()),
            Component::Normal(name) => match root.join(&reached).join(name).read_link() {
                Ok(_) if links == MOST_LINKS => return Err(rustix::io::Errno::LOOP.into()),
                Ok(original) => (after, links) = (original.join(after), links + 1),
                Err(_) => reached.push(name),
            },
        }
        rest = after;
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn links_are_followed_within_the_root_to_where_nothing_is_yet() {
        let dir = tempfile::tempdir().unwrap();
        let root = dir.path();
        std::fs::create_dir(root.join("var")).unwrap();
        for (original, link) in [("../../../run/new", "var/run"), ("/var/run", "absolute"), ("loop", "loop")]
        {
            symlink(original, root.join(link)).unwrap();
        }
        assert_eq!(follow_links(root, Path::new("absolute/../a")).unwrap(), root.join("run/a"));
        assert!(follow_links(root, Path::new("loop/a")).is_err());
    }
}
