//! The ClusterClass. Its variables are whole specs, so a cluster can use any field of the API.

use super::{CLASS, GENERATED, WORKER_CLASS, stream};
use crate::blueprint::{
    Blueprint,
    design::{Content, Design, Downloads, Naming},
    node::{Node, list, map},
    objects::{
        BOOTSTRAP, CONTROL_PLANE, CORE, INFRASTRUCTURE, Object, checks, deletion,
        guest::{self, SSH_KEYS, Setup},
        infrastructure,
        kubeadm::{self, Config},
        templated,
    },
    yaml,
};

/// The properties of the variable `downloads`.
const DOWNLOADS: [(&str, &str); 6] = [
    ("aptMirror", "A URL in place of the distribution's archive."),
    ("kubernetesAptMirror", "A URL in place of https://pkgs.k8s.io."),
    ("registryMirror", "A URL that containerd tries before any registry."),
    ("httpProxy", "A proxy's URL, for apt, curl and containerd."),
    ("noProxy", "Hosts, domains and ranges to reach without the proxy, with commas."),
    ("extraCa", "Certificates in PEM for the guests to trust."),
];

pub fn template() -> String {
    // Installed templates cannot be edited, so they hold only what every cluster has. Patches add the rest.
    let plain = Design { is_control_plane_schedulable: false, ..Design::from(&Blueprint::default()) };
    let object = |api_version, kind, spec| Object::new(api_version, kind, CLASS, templated(spec));
    let cluster = object(INFRASTRUCTURE, "PveClusterTemplate", map! {});
    let machine =
        object(INFRASTRUCTURE, "PveMachineTemplate", map! { "source": infrastructure::source(&plain) });
    let config = map! { "kubeadmConfigSpec": kubeadm::control_plane(&plain).settings };
    let control_plane = object(CONTROL_PLANE, "KubeadmControlPlaneTemplate", config);
    let worker = object(BOOTSTRAP, "KubeadmConfigTemplate", kubeadm::worker(&plain).settings);

    let reference = |template: &Object| map! { "templateRef": template.versioned_reference() };
    let care = map! { "deletion": deletion(), "healthCheck": map! { "checks": checks() } };
    let workers = map! { "class": WORKER_CLASS, "bootstrap": reference(&worker), "infrastructure": reference(&machine) };
    let spec = map! {
        "infrastructure": reference(&cluster),
        "controlPlane": reference(&control_plane)
            .and(map! { "machineInfrastructure": reference(&machine) })
            .and(care.clone()),
        "workers": map! { "machineDeployments": list![workers.and(care)] },
        "variables": variables(),
        "patches": patches(&with_variables(plain), [&cluster, &machine, &control_plane, &worker]),
    };
    let class = Object::new(CORE, "ClusterClass", CLASS, spec);
    GENERATED.to_owned() + &stream(&[class, cluster, machine, control_plane, worker].map(Object::into_node))
}

/// The design with Go templates for what a cluster's variables say.
fn with_variables(plain: Design) -> Design {
    let setting = |name: &str, filter: &str| format!("{{{{ dig `downloads` `{name}` `` . {filter}}}}}");
    let [apt_mirror, kubernetes_apt_mirror, registry_mirror, http_proxy, no_proxy, _] =
        DOWNLOADS.map(|(name, _)| setting(name, "| trim "));
    let extra_ca = format!("extraCa: {}", setting("extraCa", "| replace `-----` ` ` "));
    let mut design = Design {
        naming: Naming::Given {
            control_plane: Node::Absent,
            workers: Node::Absent,
            worker_config: Node::Absent,
        },
        endpoint: "{{ .pveCluster.controlPlaneEndpoint.host }}".to_owned(),
        downloads: Some(Downloads {
            apt_mirror,
            kubernetes_apt_mirror,
            registry_mirror,
            http_proxy,
            no_proxy: vec![no_proxy],
            extra_ca: Some(Content::Substituted(extra_ca.into())),
        }),
        ssh_keys: Some(Content::Substituted("# sshKeys\n".into())),
        ..plain
    };
    let ranges = |name| format!("{{{{ dig `builtin` `cluster` `network` `{name}` list . | join `,` }}}}");
    (design.network.pods, design.network.services) =
        (vec![ranges("pods").into()], vec![ranges("services").into()]);
    design
}

fn variables() -> Node {
    let variable = |name: &str, required: bool, description: &str, schema: Node| {
        let schema = map! { "description": description }.and(schema);
        map! { "name": name, "required": required, "schema": map! { "openAPIV3Schema": schema } }
    };
    let spec = |name, description| {
        variable(
            name,
            true,
            description,
            map! { "type": "object", "x-kubernetes-preserve-unknown-fields": true },
        )
    };
    let keys = map! { "type": "array", "items": map! { "type": "string" } };
    let properties = DOWNLOADS.map(|(name, text)| (name, map! { "description": text, "type": "string" }));
    let downloads = map! { "type": "object", "properties": Node::map(properties) };
    list![
        variable("sshKeys", true, "Public keys that may log in as root.", keys),
        spec("pveCluster", "The spec of a PveCluster. kube-vip announces its controlPlaneEndpoint.host."),
        spec("controlPlaneMachine", "The spec of a PveMachine, for the control plane."),
        spec("workerMachine", "The spec of a PveMachine, for workers. A MachineDeployment may override it."),
        variable("downloads", false, "How guests reach packages and images.", downloads),
    ]
}

fn patches(design: &Design, [cluster, machine, control_plane, worker]: [&Object; 4]) -> Node {
    let definition = |template: &Object, resources: &Node, patches: Node| {
        let selector =
            map! { "apiVersion": template.api_version, "kind": template.kind, "matchResources": resources };
        map! { "selector": selector, "jsonPatches": patches }
    };
    let spec_from = |variable: &str| {
        list![
            map! { "op": "replace", "path": "/spec/template/spec", "valueFrom": map! { "variable": variable } }
        ]
    };
    let of_control_plane = map! { "controlPlane": true };
    let of_workers = map! { "machineDeploymentClass": map! { "names": list![WORKER_CLASS] } };
    let infrastructure = list![
        definition(cluster, &map! { "infrastructureCluster": true }, spec_from("pveCluster")),
        definition(machine, &of_control_plane, spec_from("controlPlaneMachine")),
        definition(machine, &of_workers, spec_from("workerMachine")),
    ];
    let (inside, at_top) = ("/spec/template/spec/kubeadmConfigSpec", "/spec/template/spec");
    let bootstrap = list![
        definition(
            control_plane,
            &of_control_plane,
            additions(design, inside, kubeadm::control_plane(design))
        ),
        definition(worker, &of_workers, additions(design, at_top, kubeadm::worker(design))),
    ];
    list![
        map! { "name": "infrastructure", "definitions": infrastructure },
        map! { "name": "bootstrap", "definitions": bootstrap },
    ]
}

/// The patches that add users, files and the first commands to the kubeadm config at `path`.
fn additions(design: &Design, path: &str, config: Config) -> Node {
    let add = |field: &str| map! { "op": "add", "path": format!("{path}/{field}") };
    let render = |template: String| map! { "valueFrom": map! { "template": template } };
    // Encoded, a key's comment is safe from YAML and jinja. Each key has a file, since one holds only 10 kB.
    let path_of_key = format!("{SSH_KEYS}.{{{{ $index }}}}");
    let key = map! { "path": path_of_key, "encoding": "base64", "content": "{{ println $key | b64enc }}" };
    let keys =
        ["{{- range $index, $key := .sshKeys }}\n", &yaml::document(&list![key]), "{{- end }}\n"].concat();

    // A patch's template is limited to 10 kB, and scripts need none.
    let (scripts, files): (Vec<_>, _) =
        config.files.into_iter().partition(|file| file.to_json()["permissions"] == "0755");
    let files = yaml::document(&Node::list(files)) + &keys;
    let mut patches = vec![add("users").and(map! { "value": config.users }), add("files").and(render(files))];
    patches.extend(scripts.into_iter().map(|script| add("files/-").and(map! { "value": script })));
    let Setup { commands, .. } = guest::downloads(design).with_ssh_keys(design);
    let prepend = |command| add("preKubeadmCommands/0").and(map! { "value": command });
    patches.extend(commands.into_iter().rev().map(prepend));
    Node::list(patches)
}
