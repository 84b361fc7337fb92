use serde_json::{Value, from_value, json};

use super::*;
use crate::doctor::report::Status::{self, Failed, Warning};

/// Checks three machines on a pool in 192.0.2.0/24, after `change` to the pool, the PveCluster and the two ranges.
fn checked(change: Value) -> (Vec<Finding>, Cluster) {
    let mut given = json!({
        "pool": { "addresses": ["192.0.2.20-192.0.2.29"], "prefix": 24, "gateway": "192.0.2.1" },
        "cluster": { "controlPlaneEndpoint": { "host": "192.0.2.10" } },
        "pods": "10.244.0.0/16",
        "services": "10.96.0.0/12",
    });
    json_patch::merge(&mut given, &change);
    let range = |what: &str| (format!("clusterNetwork.{what}"), given[what].as_str().unwrap().to_owned());
    let spec = from_value(given["cluster"].clone()).unwrap();
    let mut cluster = Cluster { spec, ranges: ["pods", "services"].map(range).into(), ..Cluster::default() };
    let pool = Pool { title: "the pool".into(), spec: given["pool"].clone(), claims: 3 };
    (check(&mut cluster, &[pool]), cluster)
}

#[test]
fn each_mistake_gives_one_finding() {
    let balancer = |settings: Value| json!({ "cluster": { "loadBalancer": settings } });
    let cases: Vec<(Value, Status, &str)> = vec![
        (json!({ "pods": "10.96.0.0/16" }), Failed, "overlaps 10.96.0.0/16 of clusterNetwork.pods"),
        (json!({ "pods": "10.244.0.0" }), Failed, "is no network"),
        (json!({ "pods": "192.0.0.0/16" }), Failed, "overlaps the machines' subnet 192.0.2.0/24"),
        (json!({ "services": "192.0.2.0/28" }), Failed, "overlaps the machines' subnet"),
        (json!({ "services": "192.0.2.128/25" }), Warning, "hides a part"),
        (json!({ "cluster": { "nameservers": ["10.100.0.53"] } }), Failed, "hides the nameserver"),
        (json!({ "pool": { "gateway": "192.0.3.1" } }), Failed, "gateway 192.0.3.1 is outside 192.0.2.0/24"),
        (json!({ "pool": { "gateway": "fe80::1" } }), Failed, "is outside"),
        (json!({ "pool": { "gateway": "192.0.2.1/24" } }), Failed, "spec.gateway must be"),
        (json!({ "pool": { "prefix": 33 } }), Failed, "spec.prefix must be"),
        (json!({ "pool": { "addresses": ["192.0.2.20-192.0.3.20"] } }), Failed, "is not all in 192.0.2.0/24"),
        (json!({ "pool": { "addresses": ["192.0.2.20-29"] } }), Failed, "must be a list of addresses"),
        (json!({ "pool": { "addresses": "192.0.2.20" } }), Failed, "must be a list of addresses"),
        (json!({ "pool": { "addresses": ["192.0.2.0/30", "192.0.2.2"] } }), Failed, "it has 2 addresses"),
        (json!({ "pool": { "excludedAddresses": ["192.0.2.23-192.0.2.99"] } }), Warning, "a rollout needs"),
        (json!({ "cluster": { "controlPlaneEndpoint": { "host": "192.0.3.10" } } }), Warning, "is outside"),
        (balancer(json!({})), Failed, "loadBalancer.prefix"),
        (balancer(json!({ "prefix": 29, "gateway": "192.0.2.1" })), Failed, "is outside 192.0.2.8/29"),
        (balancer(json!({ "prefix": 32, "gateway": "192.0.2.1" })), Warning, "unless it is on the link"),
    ];
    for (change, status, words) in cases {
        let (findings, _) = checked(change.clone());
        assert!(
            matches!(&findings[..], [one] if one.status == status && one.message.contains(words)),
            "{change}: {findings:?}"
        );
    }
}

#[test]
fn what_can_work_passes() {
    for change in [
        json!({}),
        json!({ "pool": { "gateway": null } }),
        json!({ "pool": { "addresses": ["2001:db8::/64"], "prefix": 64, "gateway": "fe80::1" } }),
        json!({ "pods": "fd00:10:244::/56", "cluster": { "loadBalancer": { "prefix": 24 } } }),
    ] {
        assert_eq!(checked(change.clone()).0, [], "{change}");
    }
}

#[test]
fn the_endpoint_must_avoid_what_the_pool_gives_out_and_no_range_that_failed() {
    let avoided = |change: Value, address: &str| {
        let holds =
            |(_, range): &(String, String)| Span::parse(range).unwrap().covers(Span::parse(address).unwrap());
        checked(change).1.ranges.iter().any(holds)
    };
    for address in ["192.0.2.25", "192.0.2.1", "192.0.2.255", "10.96.0.1"] {
        assert!(avoided(json!({}), address), "{address}");
    }
    assert!(!avoided(json!({ "pool": { "excludedAddresses": ["192.0.2.24/31"] } }), "192.0.2.25"));
    assert!(!avoided(json!({ "pods": "192.0.0.0/16" }), "192.0.2.10"));
}
