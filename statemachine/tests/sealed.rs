//! The sealed module, compiled by itself: were it to name a type of the model, this would not build.

#[allow(dead_code, unused_imports, reason = "what reads the columns is not here")]
#[path = "../src/released/mod.rs"]
mod released;

use rkyv::util::AlignedVec;

#[test]
fn every_released_version_is_read_without_the_model() {
    let fixtures = [
        include_str!("../fixtures/v1.hex"),
        include_str!("../fixtures/v2.hex"),
        include_str!("../fixtures/v3.hex"),
    ];
    for ((version, fixture), kinds_of_event) in (1..).zip(fixtures).zip([21, 35, 47]) {
        let mut bodies = Vec::from_iter(fixture.lines().map(|line| {
            let mut body = AlignedVec::<16>::new();
            body.extend_from_slice(&hex::decode(line).unwrap()[2..]);
            body
        }));
        released::checkpoint(version, &bodies.pop().unwrap()).unwrap();
        let kinds = bodies.iter().map(|body| released::record(version, body).unwrap().event.kind());
        assert_eq!(std::collections::BTreeSet::from_iter(kinds).len(), kinds_of_event);
    }
}
