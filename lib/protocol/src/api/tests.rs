use http::{HeaderMap, Request};
use serde_json::{Value, json};

use super::{openapi::Limits, *};

fn keyed<T: Idempotent>(json: Value) -> Result<Keyed<T>> {
    let headers = HeaderMap::from_iter([("idempotency-key".parse().unwrap(), "k".parse().unwrap())]);
    Keyed::new("/p", &headers, &json)
}

fn create(options: Value) -> Result<(), String> {
    let mut json = json!({ "templateID": "t" });
    json.as_object_mut().unwrap().extend(options.as_object().unwrap().clone());
    keyed::<NewSandbox>(json).and_then(|it| it.body().map(drop)).map_err(|error| error.message)
}

#[test]
fn option_is_refused_by_name_at_any_depth_unless_it_asks_for_nothing() {
    for (options, words) in [
        (json!({ "colour": [] }), "the option \"colour\""),
        (json!({ "network": { "allowIn": [] } }), "the option \"allowIn\""),
        (json!({ "autoResume": { "enabled": true, "when": 1 } }), "the option \"when\""),
        (json!({ "network": { "denyOut": "a" } }), "network.denyOut must be a list of strings"),
        (json!({ "autoResume": [true] }), "autoResume must be an object"),
        (json!({ "network": { "egressProxy": {} } }), "SOCKS"),
        (json!({ "volumeMounts": [{}] }), "volumes: leave out volumeMounts"),
        (json!({ "memory": false }), "the option \"memory\""),
        (json!({ "network": { "memory": true } }), "the option \"memory\""),
        (json!({ "network": { "httpsPorts": [65536] } }), "network.httpsPorts[0]"),
        (json!({ "pausedRetentionSeconds": 1 }), "pausedRetentionSeconds must be from 3600 to 3155760000"),
    ] {
        let message = create(options).unwrap_err();
        assert!(message.contains(words), "{message}");
    }
    let nothing = json!({ "colour": null, "volumeMounts": [], "iam": { "tokens": {} }, "memory": true,
        "network": { "rules": {}, "allowOut": null }, "mcp": { "any": { "thing": [[1]] } } });
    assert_eq!(create(nothing), Ok(()));
    assert!(keyed::<NewSandbox>(json!({ "templateID": "t", "iam": { "a": 1 } })).is_err());
    assert!(Body::<PauseOptions>::parse(b"[true, true]").is_err());
    assert!(Body::<NewRetention>::parse(b"").is_err());
}

/// These texts are what stored receipts' fingerprints were made of.
#[test]
fn fingerprints_text_never_changes() {
    fn text<T: Idempotent>(json: Value) -> String {
        keyed::<T>(json).unwrap().key.unwrap().request
    }
    let create = json!({ "network": { "denyOut": [], "allowOut": null }, "secure": true, "timeout": null,
        "cpuCount": null, "metadata": { "b": "", "a": "é" }, "templateID": "t" });
    assert_eq!(
        text::<NewSandbox>(create),
        r#"["/p",{"templateID":"t","metadata":{"a":"é","b":""},"secure":true,"cpuCount":null,"network":{"allowOut":null,"denyOut":[]}}]"#
    );
    assert_eq!(text::<NewForks>(json!({ "count": 2, "timeout": 5 })), r#"["/p",{"timeout":5,"count":2}]"#);
    assert_eq!(
        text::<NewSnapshot>(json!({ "memory": false, "name": "n" })),
        r#"["/p",{"name":"n","memory":false}]"#
    );
    let cold = json!({ "autoResume": null, "image": "i", "cpuCount": 1,
        "attachedDrives": [{ "source": { "image": "d" }, "driveID": "a" }] });
    assert_eq!(
        text::<NewColdSandbox>(cold),
        concat!(
            r#"["/p",{"image":"i","timeout":null,"metadata":null,"envVars":null,"autoPause":null,"secure":null,"#,
            r#""allowInternetAccess":null,"cpuCount":1,"memoryMB":null,"diskSizeMB":null,"attachedDrives":"#,
            r#"[{"driveID":"a","source":{"image":"d"},"readOnly":null,"mountPath":null,"subPath":null,"#,
            r#""diskSizeMB":null}],"autoResume":null}]"#
        )
    );
}

#[test]
fn query_joins_repeats_drops_empties_and_reads_back_what_a_client_writes() {
    let parse = |query| Query::<SandboxFilter>::parse(Some(query)).map_err(|error| error.message);
    let filter = parse("state=running&limit=&state=paused&metadata=a%3D%25").unwrap();
    let request = routes::request::<routes::ListSandboxes>(&[], &filter).unwrap();
    assert_eq!(request.uri(), "/v2/sandboxes?metadata=a%3D%25&state=running%2Cpaused");
    assert_eq!(parse("limit=0").err().unwrap(), "limit must be from 1 to 100");
    assert_eq!(parse("state=asleep").err().unwrap(), "the parameter state cannot be \"asleep\"");
    assert_eq!(parse("x").err().unwrap(), "aenv does not support the parameter \"x\"");
    assert_eq!(routes::request::<routes::Kill>(&["a/b"], &()).unwrap().uri(), "/sandboxes/a%2Fb");
}

#[test]
fn edited_reply_keeps_the_fields_that_its_type_lacks() {
    let sent = r#"{"snapshotID":"a","names":[],"cursor":"1-a","newer":{"b":1}}"#;
    let mut row: Verbatim<Snapshot> = serde_json::from_str(sent).unwrap();
    assert_eq!(serde_json::to_string(&row).unwrap(), sent);
    row.edit(|it| (it.cursor, it.snapshot_id) = (None, "b".into()));
    assert_eq!(json!(row), json!({ "snapshotID": "b", "names": [], "newer": { "b": 1 } }));
}

#[test]
fn every_link_in_a_document_leads_somewhere_and_only_a_gateways_has_its_routes() {
    for is_gateway in [false, true] {
        let document = openapi::document(Limits { timeout_secs: 60, memory_mib: 512 }, is_gateway);
        for rest in document.to_string().split("\"$ref\":\"#").skip(1) {
            let pointer = rest.split_once('"').unwrap().0;
            assert!(document.pointer(pointer).is_some(), "{pointer}");
        }
        assert_eq!(document["paths"].get("/aenv/nodes").is_some(), is_gateway);
        assert!(document["paths"].get("/aenv/cluster/status").is_none());
        assert_eq!(Limits::of(&document).map(|it| (it.timeout_secs, it.memory_mib)), Some((60, 512)));
    }
}

#[test]
fn id_is_escaped_and_a_template_called_aenv_keeps_its_routes() {
    let escaped = |method: &str, path: &str| {
        let mut request = Request::builder().method(method).uri(path).body(()).unwrap();
        reference::escape_namespace(&mut request);
        request.uri().to_string()
    };
    assert_eq!(escaped("DELETE", "/templates/aenv/a:b"), "/templates/aenv%2Fa:b");
    assert_eq!(escaped("DELETE", "/templates/aenv/builds"), "/templates/aenv%2Fbuilds");
    assert_eq!(escaped("GET", "/templates/aenv/a/builds?limit=1"), "/templates/aenv%2Fa/builds?limit=1");
    assert_eq!(escaped("GET", "/templates/aliases/aenv/a"), "/templates/aliases/aenv%2Fa");
    for path in ["/templates/aenv", "/templates/aenv/builds?limit=1", "/templates/aenv/tags", "/aenv/disk"] {
        assert_eq!(escaped("GET", path), path);
    }
}

#[test]
fn document_has_a_numbers_range_and_no_trace_of_a_wrapper() {
    let document = openapi::document(Limits { timeout_secs: 60, memory_mib: 512 }, false);
    let schemas = &document["components"]["schemas"];
    let count = &schemas["NewForks"]["properties"]["count"];
    assert_eq!([&count["minimum"], &count["maximum"]], [1, 100], "{count}");
    let duration = &schemas["Refresh"]["properties"]["duration"];
    assert_eq!([&duration["minimum"], &duration["maximum"]], [0, 3600], "{duration}");
    assert_eq!(duration.get("description"), None);
    let entry = json!({ "$ref": "#/components/schemas/SandboxLogEntry" });
    assert_eq!(schemas["Logs"]["properties"]["logs"]["items"], entry);
}
