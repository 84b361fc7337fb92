//! What the token may do, and what a refusal means.

use std::{collections::BTreeMap, net::Ipv4Addr};

use ipnet::Ipv4Net;
use serde::{Deserialize, de::IgnoredAny};

use super::{
    Client, Error, ErrorKind, Host, Request, Result,
    privileges::{Advice, Denial, quote},
    scalar,
};

/// Privileges by path. A privilege's value says only whether it propagates.
#[derive(Debug, Default, Deserialize)]
pub struct Permissions(BTreeMap<String, BTreeMap<String, IgnoredAny>>);

impl Permissions {
    pub fn grants(&self, path: &str, privilege: &str) -> bool {
        self.0.get(path).is_some_and(|privileges| privileges.contains_key(privilege))
    }

    /// As [`Self::grants`], for the list of all paths, which leaves out a storage that has no entry of its own.
    pub(crate) fn grants_on_storage(&self, storage: &str, privilege: &str) -> bool {
        let own = format!("/storage/{storage}");
        self.grants(if self.0.contains_key(&own) { &own } else { "/storage" }, privilege)
    }

    /// The paths on which the token has any privilege.
    pub fn paths(&self) -> impl Iterator<Item = &str> {
        self.0.iter().filter(|(_, privileges)| !privileges.is_empty()).map(|(path, _)| path.as_str())
    }
}

#[derive(Debug, Deserialize)]
pub struct Bridge {
    #[serde(rename = "iface")]
    pub name: String,
    #[serde(rename = "type")]
    kind: String,
    /// The host's own address on the bridge, with its prefix. A VNet has none, and neither do some bridges.
    #[serde(default, rename = "cidr", deserialize_with = "scalar::parsed")]
    pub address: Option<Ipv4Net>,
    /// The host's default gateway. Only the bridge that leads to it has one.
    #[serde(default, deserialize_with = "scalar::parsed")]
    pub gateway: Option<Ipv4Addr>,
}

impl Bridge {
    pub fn is_vnet(&self) -> bool {
        self.kind == "vnet"
    }
}

impl Client {
    /// The token's privileges on one path, which need not exist yet, or else on every path that has an entry.
    pub async fn permissions(&self, path: Option<&str>) -> Result<Permissions> {
        self.call(Request::get("/access/permissions").param_if("path", path)).await
    }

    /// The bridges and SDN VNets of a host that the token may use.
    pub async fn bridges(&self, host: &Host) -> Result<Vec<Bridge>> {
        self.call(Request::get("/nodes/{node}/network").host(host).param("type", "any_bridge")).await
    }

    /// What to say if a resource pool does not exist. Only a token with `Pool.Audit` is told.
    pub async fn missing_pool(&self, pool: &str) -> Result<Option<String>> {
        Ok(self.check_pool(pool).await?.map(|advice| advice.to_string()))
    }

    /// As [`Self::missing_pool`], with the problem and its command apart.
    pub(crate) async fn check_pool(&self, pool: &str) -> Result<Option<Advice>> {
        match self.call::<IgnoredAny>(Request::get("/pools").param("poolid", pool)).await {
            Err(error) if error.is_outage() => Err(error),
            Err(error) if error.message.contains("does not exist") => Ok(Some(no_such_pool(pool))),
            _ => Ok(None),
        }
    }
}

fn no_such_pool(pool: &str) -> Advice {
    Advice {
        problem: format!("there is no resource pool {pool}"),
        command: format!("pveum pool add {}", quote(pool)),
    }
}

/// The error for a 403 whose text is `refusal`: which privilege is missing where, and how to grant it.
pub(super) fn explain(token: &str, major: Option<u32>, request: &Request, refusal: &str) -> Error {
    let detail = refusal.split_once("failed (").and_then(|(_, rest)| Some(rest.rsplit_once(')')?.0));
    if let Some(pool) =
        detail.and_then(|detail| detail.strip_prefix("pool '")?.strip_suffix("' does not exist"))
    {
        return Error::advised(ErrorKind::Forbidden, no_such_pool(pool));
    }
    let named = detail.and_then(|detail| detail.split_once(", ")).map(|(path, rest)| (path.to_owned(), rest));
    match named.or_else(|| implied(request)) {
        // Anything longer than names is a rule that no role of ours mends, such as one on tags.
        Some((path, privilege)) if path.starts_with('/') && !privilege.contains(' ') => {
            let denial = Denial { token: token.into(), major, path, privilege: privilege.into(), role: None };
            Error::advised(ErrorKind::Forbidden, Advice::from(&denial))
        }
        _ => Error::new(
            ErrorKind::Forbidden,
            format!(
                "the token {token} may not {} {} ({refusal}); `capve doctor` checks its privileges",
                request.method, request.route
            ),
        ),
    }
}

/// What a refusal without details is about. Proxmox gives none where a rule has alternatives.
fn implied(request: &Request) -> Option<(String, &'static str)> {
    let segment = |index| request.path.split('/').nth(index).unwrap_or_default();
    let pool = request.params.iter().find(|(key, _)| key == "pool").map(|(_, pool)| format!("/pool/{pool}"));
    match request.route.rsplit('/').next()? {
        "clone" | "qemu" => Some((pool.unwrap_or_else(|| "/vms".into()), "VM.Allocate")),
        "download-url" => Some((format!("/nodes/{}", segment(2)), "Sys.AccessNetwork")),
        "upload" => Some((format!("/storage/{}", segment(4)), "Datastore.AllocateTemplate")),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_names_the_privilege_and_path_even_where_proxmox_does_not() {
        let on_host = |route| Request::post(route).host(&"pve1".into());
        let clone = || on_host("/nodes/{node}/qemu/{vmid}/clone").arg(9000);
        for (request, refusal, expected) in [
            (clone(), "Permission check failed (/vms/9000, VM.Clone)", "lacks VM.Clone on /vms/9000"),
            (clone().param("pool", "k8s"), "Permission check failed", "lacks VM.Allocate on /pool/k8s"),
            (clone(), "Permission check failed (pool 'k8s' does not exist)", "run: pveum pool add k8s"),
            (
                on_host("/nodes/{node}/storage/{storage}/upload").arg("local"),
                "HTTP 403 Forbidden",
                "lacks Datastore.AllocateTemplate on /storage/local",
            ),
            (clone(), "Permission check failed (/, Sys.Modify for modifying tag 'a')", "modifying tag 'a'"),
        ] {
            let message = explain("a@pve!b", Some(9), &request, refusal).message;
            assert!(message.contains(expected), "{message}");
        }
    }
}
