//! The same promises in a bucket, and those that are particular to one.

use std::sync::atomic::{AtomicBool, Ordering};

use futures_util::future::join_all;

use super::{
    damage,
    gate::Verdict,
    kills::{Call, Fault, fail_at},
    races,
    site::{Site, gate, tidy},
    snapshots,
    weed::Weed,
};
use crate::{
    Bucket, RepositorySettings,
    repository::{Repository, RepositoryError, StoredSnapshot, document, layout, store::Note},
};

/// One test, because the server takes seconds to start.
#[tokio::test]
async fn a_bucket_keeps_the_same_promises() {
    let weed = Weed::start().await;
    tokio::join!(
        snapshots::on_s3(&weed),
        damage::on_s3(&weed),
        a_large_upload_that_fails_is_aborted(&weed),
        a_refusal_names_its_cause_and_no_key(&weed),
        async { races::shuffle(&Site::new(weed.settings()), 0).await },
        async {
            for (call, step) in [(Call::Commit, 12), (Call::Withdraw, 2), (Call::Collect, 16)] {
                assert!(Box::pin(fail_at(&Site::new(weed.settings()), call, Fault::Kill, step)).await);
            }
        },
    );
}

#[tokio::test]
#[ignore = "takes minutes"]
async fn a_kill_at_any_step_in_a_bucket_loses_nothing_and_leaves_nothing() {
    let weed = Weed::start().await;
    let kills = [Call::Commit, Call::Withdraw, Call::Collect].map(async |call| {
        let mut step = 0;
        while fail_at(&Site::new(weed.settings()), call, Fault::Kill, step).await {
            step += 1;
        }
    });
    let shuffles = (0..4).map(async |seed| races::shuffle(&Site::new(weed.settings()), seed).await);
    tokio::join!(join_all(kills), join_all(shuffles));
}

async fn a_large_upload_that_fails_is_aborted(weed: &Weed) {
    let site = Site::new(weed.settings());
    let content = b"seven b".repeat((9 << 20) / 7);
    let chains = [("memory".into(), vec![site.layer(&content)])].into();
    let record = StoredSnapshot { chains, ..site.record("s", &[]) };
    let fail_to_finish = async |node: &Repository, and_the_rest: bool| {
        let has_failed = AtomicBool::new(false);
        gate(node).set(move |request| {
            let fails = request.starts_with("finish uploading");
            let is_down = has_failed.fetch_or(fails, Ordering::Relaxed) && and_the_rest;
            std::future::ready(if fails || is_down { Verdict::Refuse } else { Verdict::Pass })
        });
        node.commit(&record).await.unwrap_err();
        gate(node).open();
        assert_eq!(weed.unfinished_uploads().await, usize::from(and_the_rest));
    };
    let a = site.node("a").await;
    fail_to_finish(&a, false).await;
    fail_to_finish(&a, true).await;
    tidy(&a).await;
    assert_eq!(weed.unfinished_uploads().await, 0, "the next hold aborts it");
    fail_to_finish(&a, true).await;
    let a = site.node("a").await;
    assert_eq!(weed.unfinished_uploads().await, 0, "the next start aborts it");

    // The note of an upload that is over.
    let note = Note { key: "layers/sha256/none".into(), upload: "over".into() };
    site.store.write("uploads/a.1", &note).await.unwrap();
    tidy(&site.node("a").await).await;
    site.assert_holds_only(&[], &[]).await;

    a.commit(&record).await.unwrap();
    let found = a.pointers("s").await.unwrap().unwrap();
    assert!(site.read(&found.record.chains["memory"][0]).await == content);
    tidy(&a).await;
    assert_eq!(site.keys(layout::UPLOADS).await, [""; 0]);
}

async fn a_refusal_names_its_cause_and_no_key(weed: &Weed) {
    let bucket = Bucket { access_key_secret: Some("wrong-secret".into()), ..weed.bucket() };
    let site = Site::new(RepositorySettings::S3(Box::new(bucket)));
    let error = site.store.list(layout::NODES).await.err().unwrap();
    let text = format!("{error} {error:?}");
    assert!(text.contains("SignatureDoesNotMatch") && text.contains("s3://aenv-test"), "{text}");
    assert!(!text.contains("secret") && !text.contains("test-key-id") && !text.contains('<'), "{text}");
}

#[test]
fn the_note_of_an_upload_of_version_1_is_read() {
    let fixture = include_str!("../../../fixtures/repository-v1");
    let text = fixture.lines().find_map(|line| line.strip_prefix("uploads/a.1 ")).unwrap();
    assert_eq!(document::decode::<Note>("note", text.as_bytes()).unwrap().upload, "upload-1");
}

#[test]
fn wrong_settings_are_refused_without_a_request() {
    let good = Bucket {
        endpoint: Some("http://127.0.0.1:1".into()),
        name: "bucket".into(),
        access_key_id: Some("id".into()),
        access_key_secret: Some("hidden".into()),
        ..Bucket::default()
    };
    let open = |bucket| Repository::new(&RepositorySettings::S3(Box::new(bucket)), "a");
    open(good.clone()).unwrap();
    for (bucket, problem) in [
        (Bucket { name: "a/b".into(), ..good.clone() }, "the bucket"),
        (Bucket { region: Some("a\nb".into()), ..good.clone() }, "the region"),
        (Bucket { prefix: "a/../b".into(), ..good.clone() }, "prefix"),
        (Bucket { endpoint: Some("http://me:hidden@127.0.0.1:1".into()), ..good.clone() }, "the endpoint"),
        (Bucket { endpoint: Some("ftp://127.0.0.1:1".into()), ..good.clone() }, "the endpoint"),
        (Bucket { virtual_hosted: Some(true), ..good.clone() }, "needs a host name"),
        (Bucket { access_key_id: None, ..good.clone() }, "set both"),
        (Bucket { security_token: Some("hidden\n".into()), ..good.clone() }, "security_token"),
    ] {
        let Err(RepositoryError::Settings(text)) = open(bucket) else { panic!("{problem} was accepted") };
        assert!(text.contains(problem) && !text.contains("hidden"), "{text}");
    }
}
