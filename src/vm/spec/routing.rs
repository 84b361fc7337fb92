//! A spec's routes, routing rules and VRFs, checked for what the guest would refuse only after it has booted.

use std::{
    collections::BTreeSet,
    net::{IpAddr, Ipv4Addr},
};

use ipnet::IpNet;

use super::network::address;
use crate::{
    api::{
        names::Cidr,
        network::{Route, RoutingRule, Vrf},
    },
    seed,
};

/// The tables `default`, `main` and `local`.
const KERNEL_TABLES: [u32; 3] = [253, 254, 255];

/// `parent` is the field that holds the routes.
pub(super) fn routes(parent: &str, routes: &[Route]) -> Result<Vec<seed::Route>, String> {
    let route = |Route { to, via, metric, table }: &Route| {
        let via = via.as_ref().map(|via| address(&format!("{parent}.routes.via"), via)).transpose()?;
        let to = network(&format!("{parent}.routes.to"), to)?.unwrap_or_else(|| everything_like(via));
        let route = seed::Route { to, via, metric: *metric, table: *table };
        route.validate("routes.to").map_err(|error| format!("{parent}.{error}"))?;
        Ok(route)
    };
    routes.iter().map(route).collect()
}

pub(super) fn rules(
    parent: &str,
    rules: &[RoutingRule],
    vrf_table: Option<u32>,
) -> Result<Vec<seed::Rule>, String> {
    let field = format!("{parent}.routingPolicy");
    let rule = |RoutingRule { from, to, table, priority }: &RoutingRule| {
        let side = |name, given: &Option<Cidr>| {
            given.as_ref().map(|given| network(&format!("{field}.{name}"), given)).transpose()
        };
        let sides = [side("from", from)?, side("to", to)?];
        let named = sides.iter().flatten().flatten().next().map(IpNet::addr);
        let [from, to] =
            sides.map(|side| side.map(|network| network.unwrap_or_else(|| everything_like(named))));
        match (from, to, table.or(vrf_table)) {
            (None, None, _) => Err(format!("{field}: give from, to or both")),
            (Some(from), Some(to), _) if from.addr().is_ipv4() != to.addr().is_ipv4() => {
                Err(format!("{field}: from and to must both be IPv4 or both IPv6, unlike {from} and {to}"))
            }
            (_, _, None) => Err(format!("{field}.table: give the routing table that the rule leads to")),
            (_, _, Some(table)) => Ok(seed::Rule { from, to, table, priority: *priority }),
        }
    };
    rules.iter().map(rule).collect()
}

/// `interfaces` are the names of the machine's NICs in the guest.
pub(super) fn vrfs(vrfs: &[Vrf], interfaces: &[String]) -> Result<Vec<seed::Vrf>, String> {
    let (mut tables, mut members) = (BTreeSet::from(KERNEL_TABLES), BTreeSet::new());
    let vrf = |vrf: &Vrf| {
        let Vrf { name, table, .. } = vrf;
        if !tables.insert(*table) {
            return Err(format!("vrfs.table: {table} is the kernel's or another VRF's; give {name} its own"));
        }
        let member =
            |given: &String| match interfaces.iter().find(|known| known.eq_ignore_ascii_case(given.trim())) {
                Some(known) if members.insert(known) => Ok(known.clone()),
                Some(known) => {
                    Err(format!("vrfs.interfaces: {known} is listed twice, and can be in only one VRF"))
                }
                None => Err(format!(
                    "vrfs.interfaces: {given:?} is not among the interfaces [{}]",
                    interfaces.join(", ")
                )),
            };
        let interfaces = vrf.interfaces.iter().map(member).collect::<Result<_, _>>()?;
        let (mut routes, rules) =
            (routes("vrfs", &vrf.routes)?, rules("vrfs", &vrf.routing_policy, Some(*table))?);
        let named = routes.iter_mut().map(|route| *route.table.get_or_insert(*table));
        if let Some(other) = named.chain(rules.iter().map(|rule| rule.table)).find(|other| other != table) {
            return Err(format!(
                "vrfs: {name} has the table {table}, so take table {other} off its route or rule"
            ));
        }
        Ok(seed::Vrf { name: name.clone(), table: *table, interfaces, routes, rules })
    };
    vrfs.iter().map(vrf).collect()
}

/// `None` for `default`, whose IP family is that of what stands beside it.
fn network(field: &str, given: &Cidr) -> Result<Option<IpNet>, String> {
    let text = given.as_str();
    if ["default", "all"].iter().any(|word| word.eq_ignore_ascii_case(text)) {
        return Ok(None);
    }
    let network = text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
    network.map(|network| Some(network.trunc())).map_err(|_| {
        format!("{field}: {text:?} is not a network such as 198.51.100.0/24, an address, or default")
    })
}

/// All addresses of the family of `address`, or else all of IPv4.
fn everything_like(address: Option<IpAddr>) -> IpNet {
    IpNet::new_assert(address.unwrap_or(Ipv4Addr::UNSPECIFIED.into()), 0).trunc()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn checked(given: Value) -> Result<Vec<seed::Vrf>, String> {
        vrfs(&from_value::<Vec<Vrf>>(given).unwrap(), &["eth0".into(), "eth1".into()])
    }

    #[test]
    fn default_takes_its_family_from_what_is_beside_it_and_an_address_is_a_network_of_one() {
        let vrf = checked(json!([{
            "name": "blue", "table": 5, "interfaces": [" ETH1"],
            "routes": [{"to": "Default", "via": "2001:db8::1"}, {"to": "all"}, {"to": "192.0.2.7 "}],
            "routingPolicy": [{"from": "all", "to": "2001:db8::5/64"}],
        }]));
        let seed::Vrf { interfaces, routes, rules, .. } = vrf.unwrap().remove(0);
        assert_eq!(interfaces, ["eth1"]);
        assert_eq!(
            Vec::from_iter(routes.iter().map(|it| it.to.to_string())),
            ["::/0", "0.0.0.0/0", "192.0.2.7/32"]
        );
        assert!(routes.iter().all(|route| route.table == Some(5)));
        let rule = seed::Rule {
            from: "::/0".parse().ok(),
            to: "2001:db8::/64".parse().ok(),
            table: 5,
            priority: None,
        };
        assert_eq!(rules, [rule]);
    }

    #[test]
    fn what_the_guest_would_refuse_is_named() {
        for (second, complaint) in [
            (json!({"table": 5}), "vrfs.table: 5"),
            (json!({"table": 254}), "vrfs.table: 254"),
            (json!({"interfaces": ["eth0"]}), "eth0 is listed twice"),
            (json!({"interfaces": ["net1"]}), r#""net1" is not among the interfaces [eth0, eth1]"#),
            (json!({"routes": [{"to": "10.0.0.0/8", "table": 7}]}), "take table 7 off"),
            (json!({"routes": [{"to": "10.0.0.0/33"}]}), "vrfs.routes.to"),
            (json!({"routingPolicy": [{"priority": 1}]}), "give from, to or both"),
            (json!({"routingPolicy": [{"from": "10.0.0.1", "to": "::1"}]}), "both be IPv4"),
        ] {
            let mut red = json!({"name": "red", "table": 6});
            json_patch::merge(&mut red, &second);
            let error =
                checked(json!([{"name": "blue", "table": 5, "interfaces": ["eth0"]}, red])).unwrap_err();
            assert!(error.contains(complaint), "{error}");
        }
    }
}
