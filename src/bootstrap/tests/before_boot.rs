//! Data is refused only if it is certain to fail.

use super::*;

const KEYS: [&str; 2] = ["instance-id", "local-hostname"];

fn template(body: &str) -> Vec<u8> {
    format!("## template: jinja\n#cloud-config\n{body}\n").into_bytes()
}

#[test]
fn refused_with_the_line_and_without_the_text() {
    for (data, words) in [
        (b" \n".to_vec(), "is empty"),
        (vec![0x1f, 0x8b, 0], "gzip"),
        (gzip(&vec![b'#'; 9 << 20]), "larger than 8 MiB"),
        (b"runcmd: [hunter2]".to_vec(), "does not start with #cloud-config"),
        ("\u{feff}#cloud-config\n".into(), "byte order mark"),
        (br#"{"ignition": {"hunter2"}"#.to_vec(), "not valid JSON"),
        (template("a: b\npasswd: hunter2: x"), "line 4: mapping values"),
        (gzip(&template("a: \"hunter2")), "not a valid cloud-config"),
        (template("runcmd:\n- echo hunter2: x"), "line 4: this runcmd entry is read as a mapping"),
        (template("a: '{{ .Values.hunter2 }}'"), "line 3: what stands between {{"),
        (template("a: b\nc: echo ${#hunter2}"), "line 4: {# opens a comment"),
        (template("a: '{{ ds.meta_data.local-hostname }}'"), "there are: instance_id, local_hostname"),
    ] {
        let error = check(&data, &KEYS).unwrap_err().to_string();
        assert!(error.contains(words) && !error.contains("hunter2"), "{error}");
    }
}

#[test]
fn warned_of() {
    for (data, words) in [
        (template("a: '{{ ds.meta_data.zone }}'"), "line 3 to ds.meta_data.zone"),
        (template("{% if false %}\na: b: c\n{% endif %}"), "may not be a valid cloud-config: line 4"),
        (b"#cloud-config\na: '{{ ds.meta_data.zone }}'".to_vec(), "does not start with `## template: jinja`"),
        (b"[settings.kubernetes]".to_vec(), "no format that is known"),
    ] {
        let warnings = check(&data, &KEYS).unwrap();
        assert!(warnings.len() == 1 && warnings[0].contains(words), "{warnings:?}");
    }
}

#[test]
fn accepted() {
    for data in [
        template("a: {{ ds.meta_data.local_hostname }}\nb: {{ ds.meta_data['instance-id'] }}\na: again"),
        template("a: {{ ds.meta_data.zone | default('x') }}\nb: '{% raw %}{{ .Values }} ${#c}{% endraw %}'"),
        template("a: !!binary aGk=\nruncmd:\n- [sh, -c, 'a: b']\nusers:\n- name: x"),
        b"\n#Cloud-Config\r\na: '{{ .Values }}'\r\n".to_vec(),
        b"#!/bin/sh\necho a: b: c".to_vec(),
        b"Content-Type: multipart/mixed; boundary=x\nMIME-Version: 1.0\n".to_vec(),
        b"version: v1alpha1\nmachine:\n  type: worker\n".to_vec(),
        br#"{"ignition": {"version": "2.3.0"}}"#.to_vec(),
    ] {
        assert_eq!(check(&data, &KEYS), Ok(vec![]), "{}", String::from_utf8_lossy(&data));
    }
}
