//! How hosted registries ask for a login, and how each says that one has expired.

use serde_json::json;

use crate::{layout::*, mock::*, *};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Service {
    Ghcr,
    Ecr,
    EcrPublic,
    ArtifactRegistry,
    Harbor,
}

/// From now on the registry takes only `password`, in the header `basic`, and tokens that were given for it.
fn act_as(mock: &Mock, service: Service, basic: Option<&'static str>, password: &'static str) {
    let host = mock.host.clone();
    let (path, parameters) = match service {
        Service::Ghcr | Service::Ecr => ("/token", r#",service="s",scope="repository:team/image:pull""#),
        Service::EcrPublic => ("/token/", r#",service="s",scope="aws""#),
        Service::ArtifactRegistry => ("/v2/token", ""),
        Service::Harbor => ("/service/token", r#",service="s",scope="repository:team/image:pull""#),
    };
    let challenge = move || match service {
        Service::Ecr => format!(r#"Basic realm="http://{host}/",service="s""#),
        _ => format!(r#"Bearer realm="http://{host}{path}"{parameters}"#),
    };
    let good = if service == Service::Ecr { basic.unwrap().into() } else { format!("Bearer {password}") };
    mock.hook(move |request, reply| {
        let given = request.header("authorization");
        if let Some(query) = request.path.strip_prefix(path) {
            let is_right = query.contains("scope=repository%3Ateam%2Fimage%3Apull")
                && query.contains("service=s") != parameters.is_empty()
                && given == basic.unwrap_or_default();
            let token = json!({"token": password, "expires_in": 43200}).to_string();
            return if is_right { Reply::new(200, token) } else { Reply::new(403, "") };
        }
        match service {
            _ if given == good => reply,
            _ if given.is_empty() => Reply::new(401, "").with("WWW-Authenticate", challenge()),
            Service::Ghcr | Service::Ecr => Reply::new(403, ""),
            Service::EcrPublic => Reply::new(400, ""),
            Service::ArtifactRegistry => Reply::new(401, "").with("WWW-Authenticate", challenge()),
            Service::Harbor => Reply::new(401, "").with("WWW-Authenticate", r#"Basic realm="harbor""#),
        }
    });
}

/// The client is the block daemon's kind, which reads one layer for days, and has no second try.
#[tokio::test]
async fn a_reader_goes_on_when_its_token_or_password_expires() {
    let layout = Layout::new();
    layout.tag("v", layout.image(&[layer("a")]));
    let (blob, config) = (digest(&layer("a")).parse().unwrap(), layout.0.path().join("config.json"));
    for (service, is_private) in [
        (Service::Ghcr, true),
        (Service::Ghcr, false),
        (Service::Ecr, true),
        (Service::EcrPublic, false),
        (Service::ArtifactRegistry, true),
        (Service::Harbor, true),
        (Service::Harbor, false),
    ] {
        let (mock, node) = (Mock::new(&layout), Node::with(|it| it.docker_config = Some(config.clone())));
        let settings = RegistrySettings { docker_config: Some(config.clone()), ..Default::default() };
        let reader = aenv_oci::registry::Client::new(settings).unwrap();
        for (basic, password) in [("Basic dTpvbGQ=", "old"), ("Basic dTpuZXc=", "new")] {
            let auths = json!({&mock.host: {"username": "u", "password": password}});
            fs::write(&config, json!({"auths": is_private.then_some(auths)}).to_string()).unwrap();
            act_as(&mock, service, is_private.then_some(basic), password);
            let read = reader.read_range(&format!("{}/team/image", mock.host), blob, 0..1).await;
            assert!(read.is_ok(), "{service:?}, {password}: {read:?}");
            node.pull(&named(mock.name("v"))).await;
        }
    }
}

#[tokio::test]
async fn a_password_that_is_refused_is_not_sent_again_at_once() {
    let layout = Layout::new();
    let mock = Mock::new(&layout);
    act_as(&mock, Service::Ecr, Some("Basic dTpuZXc="), "new");
    let client = aenv_oci::registry::Client::new(RegistrySettings::default()).unwrap();
    let (client, name) =
        (client.with_login(Some(Login::new("u", "old"))), format!("{}/team/image", mock.host));
    for requests in [2, 1] {
        assert!(
            client.read_range(&name, digest(b"").parse().unwrap(), 0..1).await.unwrap_err().is_permanent()
        );
        assert_eq!(mock.take_methods().len(), requests);
    }
}
