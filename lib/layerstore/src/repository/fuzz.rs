//! What the fuzzer checks of the repository's documents.

use aenv_oci::{Digest, digest::ChunkHashes};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use super::{Holdings, Marker, RepositoryError, document, layout, snapshot::Manifest};

/// `text` as a document, as the content of one with the right digest, and as a layer's name.
pub fn repository_document(text: &str) {
    let digest = Digest::of(text.as_bytes());
    let sealed = format!(r#"{{"version":1,"digest":"{digest}","content":{text}}}"#);
    for bytes in [text.as_bytes(), sealed.as_bytes()] {
        check::<Manifest>(bytes);
        check::<Holdings>(bytes);
        check::<ChunkHashes>(bytes);
        check::<Marker>(bytes);
    }
    if let Some((digest, is_layer)) = layout::parse_layer(text) {
        let key = if is_layer { layout::layer(digest) } else { layout::chunks(digest) };
        assert_eq!(key, format!("{}/{text}", layout::LAYERS));
    }
}

fn check<T: Serialize + DeserializeOwned>(bytes: &[u8]) {
    let read =
        |bytes: &[u8]| document::decode::<T>("input", bytes).map(|it| serde_json::to_value(it).unwrap());
    let content = match read(bytes) {
        Ok(content) => content,
        Err(RepositoryError::Damaged { .. } | RepositoryError::Newer { .. }) => return,
        Err(other) => panic!("a bad document is not called damaged: {other}"),
    };
    let again = read(&document::encode(&content)).unwrap();
    assert!(again == content || has_float(&content), "it changed when it was written again");

    let mut changed = bytes.to_vec();
    changed[crc32c::crc32c(bytes) as usize % bytes.len()] ^= 1;
    assert!(read(&changed).ok().is_none_or(|it| it == content), "a changed bit changed its meaning");
}

/// serde_json may read a float as its neighbour.
fn has_float(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.iter().any(has_float),
        Value::Object(members) => members.values().any(has_float),
        other => other.is_f64(),
    }
}
