//! Templates' names, made from those of images and directories.

use aenv_protocol::api::reference::{LONGEST_PART, split};

use crate::client::image::{ARCHIVES, TRANSPORTS};

/// The last part of an image's name or path, without its tag, digest or archive suffix.
pub(super) fn of_image(image: &str) -> Option<String> {
    let image = TRANSPORTS.iter().find_map(|scheme| image.strip_prefix(scheme)).unwrap_or(image);
    let last = image.trim_end_matches('/').rsplit('/').next()?.split([':', '@']).next()?;
    valid(ARCHIVES.iter().find_map(|suffix| last.strip_suffix(suffix)).unwrap_or(last))
}

/// `NAME[:TAG]` for what Docker would call an image, such as `team/sweb.base.py:latest`.
pub(super) fn reference(text: &str) -> Option<String> {
    let (name, tag) = split(text);
    Some(valid(name)? + &tag.map(|tag| format!(":{tag}")).unwrap_or_default())
}

/// `text` in the characters that a name may have.
pub(super) fn valid(text: &str) -> Option<String> {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && !"_-".contains(c));
    let mut name = Vec::from_iter(words.filter(|word| !word.is_empty())).join("-").to_ascii_lowercase();
    name.truncate(LONGEST_PART);
    Some(name).filter(|name| !name.is_empty())
}

#[cfg(test)]
mod tests {
    #[test]
    fn name_is_the_last_part_of_the_image() {
        for (image, name) in [
            ("ubuntu:22.04", Some("ubuntu")),
            ("localhost:5000/team/sweb.eval.x86_64.Django@sha256:00", Some("sweb-eval-x86_64-django")),
            ("oci:layout:v1", Some("layout")),
            ("../saved images/my app.tar", Some("my-app")),
            ("./", None),
        ] {
            assert_eq!(super::of_image(image).as_deref(), name, "{image}");
        }
    }
}
