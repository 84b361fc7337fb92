use super::*;

const FORM: &str = "application/x-www-form-urlencoded";

#[tokio::test]
async fn the_error_text_is_in_the_body_only_on_newer_versions() {
    let text = "Configuration file 'nodes/pve1/qemu-server/100.conf' does not exist";
    for (version, body) in [
        (Version::V8Early, json!({"data": null})),
        (Version::V8, json!({"data": null, "message": format!("{text}\n")})),
    ] {
        let reply = Api::instant(version).get(&vm("/config")).await;
        assert_eq!((reply.error(), reply.json()), ((500, text), body));
    }
}

#[tokio::test]
async fn bad_parameters_are_refused_by_name() {
    let api = Api::instant(Version::V9).with_vm();
    for (name, value, complaint) in [
        ("colour", "red", "not defined in schema"),
        ("net32", "virtio", "not defined in schema"),
        ("cores", "two", "type check ('integer') failed - got 'two'"),
        ("cores", "0", "minimum value of 1"),
        ("onboot", "true", "type check ('boolean')"),
        ("bios", "uefi", "enumeration"),
        ("name", "a_b", "valid DNS name"),
        ("tags", "a/b", "invalid characters in tag"),
        ("net0", "virtio,vlan=2", "vlan: property is not defined"),
        ("smbios1", "serial=h=a;i=1", "serial: value does not match"),
        ("ide2", "local:iso/a.iso", "explicit 'media=cdrom'"),
        ("skiplock", "1", "Only root"),
    ] {
        let body = form_urlencoded::Serializer::new(String::new()).append_pair(name, value).finish();
        let reply = api.raw("PUT", &vm("/config"), FORM, body).await;
        assert_eq!(reply.error(), (400, "Parameter verification failed."), "{name}={value}");
        assert!(reply.json()["errors"][name].as_str().unwrap().contains(complaint), "{reply:?}");
    }
    assert_eq!(
        api.post(CLONE, json!({})).await.json()["errors"]["newid"],
        "property is missing and it is not optional"
    );
    assert_eq!(api.sim.history_of(100).len(), 1);
}

#[tokio::test]
async fn forms_are_split_as_proxmox_splits_them() {
    let api = Api::instant(Version::V9).with_vm();
    api.raw("PUT", &vm("/config?cores=3"), FORM, "tags=a;b&description=x+y=z&name=&cores=8").await.data();
    let vm = api.sim.vm(100).unwrap();
    let values = ["tags", "description", "name", "cores"].map(|key| vm.get(key).unwrap());
    assert_eq!(values, ["a", "x y", "node-1", "3"]);
}

#[tokio::test]
async fn the_http_layer_refuses_what_proxmox_does() {
    let api = Api::instant(Version::V9).with_vm();
    let large = format!("description={}", "x".repeat(600_000));
    for (method, content_type, body, expected) in [
        ("PATCH", FORM, "", (501, "method 'PATCH' not available")),
        ("DELETE", FORM, "purge=1", (501, "Unexpected content for method 'DELETE'")),
        ("PUT", FORM, &large, (501, "for data too large")),
        ("PUT", "text/plain", "a", (506, "upload 'Content-Type 'text/plain' not implemented")),
        ("PUT", "application/json", "", (500, "malformed JSON string")),
    ] {
        assert_eq!(api.raw(method, &vm("/config"), content_type, body.to_owned()).await.error(), expected);
    }
    assert_eq!(api.get("/nowhere").await.error(), (501, "Method 'GET /nowhere' not implemented"));
    assert!(api.get("/nodes/pve9/status").await.phrase.starts_with("hostname lookup 'pve9' failed"));
}
