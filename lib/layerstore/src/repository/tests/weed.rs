//! A real S3 server on loopback: SeaweedFS, from `AENV_WEED` or the `PATH`.

use std::{
    fs::{self, File},
    net::TcpListener,
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use object_store::{
    aws::{AwsAuthorizer, AwsCredential},
    client::{HttpRequest, HttpRequestBody},
};
use reqwest::Method;
use tempfile::TempDir;

use super::site::Site;
use crate::{Bucket, RepositorySettings, repository::layout};

const KEY_ID: &str = "test-key-id";
const SECRET: &str = "test-key-secret";
const PARTS: [&str; 4] = ["master", "volume", "filer", "s3"];

pub(super) struct Weed {
    process: Child,
    directory: TempDir,
    /// For each of [`PARTS`], HTTP and gRPC.
    ports: [[u16; 2]; 4],
}

impl Weed {
    pub(super) async fn start() -> Self {
        let directory = tempfile::tempdir().unwrap();
        let keys = serde_json::json!([{ "accessKey": KEY_ID, "secretKey": SECRET }]);
        let config = serde_json::json!({ "identities": [{ "name": "test", "credentials": keys, "actions": ["Admin"] }] });
        fs::write(directory.path().join("s3.json"), config.to_string()).unwrap();
        // Below the ports that the kernel gives out, which other tests are taking meanwhile.
        let mut free =
            (fastrand::u16(10_000..19_000)..).filter(|it| TcpListener::bind(("127.0.0.1", *it)).is_ok());
        let ports = PARTS.map(|_| [free.next().unwrap(), free.next().unwrap()]);

        let mut command = Command::new(std::env::var_os("AENV_WEED").unwrap_or("weed".into()));
        command.args(["server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]);
        command.args(["-master.peers=none", "-master.volumeSizeLimitMB=64", "-volume.max=64"]);
        command.args(["-volume.minFreeSpace=0", "-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]);
        command.args(["-s3", "-s3.config=s3.json", "-s3.ip.bind=127.0.0.1", "-s3.port.iceberg=0"]);
        for (part, [http, grpc]) in PARTS.iter().zip(ports) {
            command.args([format!("-{part}.port={http}"), format!("-{part}.port.grpc={grpc}")]);
        }
        let log = File::create(directory.path().join("log")).unwrap();
        command.current_dir(&directory).stdin(Stdio::null()).stdout(Stdio::null()).stderr(log);
        let process = command.spawn().expect("no weed: install SeaweedFS, or set AENV_WEED to its program");

        let mut weed = Self { process, directory, ports };
        let (started, site) = (Instant::now(), Site::new(weed.settings()));
        // The first write makes a volume. Later ones fail until the master is 15 s old.
        let stores = async || site.store.put("probe", "x".into()).await.is_ok();
        while !(weed.ask(Method::PUT, "").await.is_ok() && stores().await && stores().await) {
            let is_starting = weed.process.try_wait().unwrap().is_none() && started.elapsed().as_secs() < 120;
            assert!(is_starting, "{}", fs::read_to_string(weed.directory.path().join("log")).unwrap());
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        weed
    }

    /// Of a new, empty repository.
    pub(super) fn settings(&self) -> RepositorySettings {
        RepositorySettings::S3(Box::new(self.bucket()))
    }

    pub(super) fn bucket(&self) -> Bucket {
        Bucket {
            endpoint: Some(format!("http://127.0.0.1:{}", self.ports[3][0])),
            name: "aenv-test".into(),
            prefix: format!("/a prefix/{}/", layout::random_id()),
            access_key_id: Some(KEY_ID.into()),
            access_key_secret: Some(SECRET.into()),
            ..Bucket::default()
        }
    }

    pub(super) async fn unfinished_uploads(&self) -> usize {
        let listing = self.ask(Method::GET, "?uploads=").await.unwrap();
        assert!(listing.contains("ListMultipartUploadsResult"), "{listing}");
        listing.matches("<Upload>").count()
    }

    /// A request about the bucket, which `object_store` has no call for.
    async fn ask(&self, method: Method, query: &str) -> reqwest::Result<String> {
        let url = format!("http://127.0.0.1:{}/aenv-test{query}", self.ports[3][0]);
        let mut request = HttpRequest::new(HttpRequestBody::empty());
        (*request.method_mut(), *request.uri_mut()) = (method.clone(), url.parse().unwrap());
        let credential = AwsCredential { key_id: KEY_ID.into(), secret_key: SECRET.into(), token: None };
        AwsAuthorizer::new(&credential, "s3", "us-east-1").try_authorize(&mut request, None).unwrap();
        let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).build()?;
        client.request(method, url).headers(request.headers().clone()).send().await?.text().await
    }
}

impl Drop for Weed {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
        for (part, [_, grpc]) in PARTS.iter().zip(self.ports) {
            let _ = fs::remove_file(format!("/tmp/seaweedfs-{part}-grpc-{grpc}.sock"));
        }
    }
}
