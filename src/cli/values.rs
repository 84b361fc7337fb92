//! The values of flags and answers, as people type them.

use std::{ffi::OsStr, fmt, net::Ipv4Addr, ops::RangeInclusive, str::FromStr};

use clap::{builder::TypedValueParser, error::ErrorKind};
use ipnet::{IpNet, Ipv4Net};
use url::Url;

use crate::api::units::{GIB, MIB, Size};

/// Names of machines and labels are made from it, and have at most 63 characters.
const MAX_NAME: usize = 40;
/// Kubernetes supports no more Nodes.
const MAX_MACHINES: u32 = 5000;

/// A parser whose error does not quote the value, as clap's would: a URL may hold a password.
#[derive(Clone)]
pub(super) struct Unquoted<T>(pub fn(&str) -> Result<T, &'static str>);

impl<T: Clone + Send + Sync + 'static> TypedValueParser for Unquoted<T> {
    type Value = T;

    fn parse_ref(
        &self,
        command: &clap::Command,
        flag: Option<&clap::Arg>,
        value: &OsStr,
    ) -> Result<T, clap::Error> {
        (self.0)(&value.to_string_lossy()).map_err(|mend| {
            let flag = flag.and_then(clap::Arg::get_long).unwrap_or_default();
            command.clone().error(ErrorKind::ValueValidation, format!("--{flag} {mend}"))
        })
    }
}

pub(super) fn cluster_name(text: &str) -> Result<String, String> {
    let name = text.trim().to_lowercase();
    let is_label = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
        && name.trim_matches('-') == name;
    let is_valid = is_label && (1..=MAX_NAME).contains(&name.len());
    is_valid
        .then_some(name)
        .ok_or(format!("must be at most {MAX_NAME} letters, digits and inner hyphens, such as demo"))
}

/// A value that needs no more than trimming.
pub(super) fn trimmed<T: FromStr<Err: fmt::Display>>(text: &str) -> Result<T, String> {
    text.trim().parse().map_err(|error: T::Err| error.to_string())
}

pub(super) fn address(text: &str) -> Result<Ipv4Addr, &'static str> {
    text.trim().parse().map_err(|_| "must be an IPv4 address, such as 192.0.2.1")
}

pub(super) fn address_in_subnet(text: &str) -> Result<Ipv4Net, &'static str> {
    text.trim().parse().map_err(|_| "must be an IPv4 address and its subnet's prefix, such as 192.0.2.9/24")
}

fn number(text: &str, range: RangeInclusive<u32>) -> Result<u32, String> {
    let number = text.trim().parse().ok().filter(|number| range.contains(number));
    number.ok_or_else(|| format!("must be a number from {} to {}", range.start(), range.end()))
}

pub(super) fn vlan(text: &str) -> Result<u32, String> {
    number(text, 1..=4094)
}

/// kubeadm gives each Node a /24, and takes a range of 1 to 65,536 of those.
pub(super) fn pod_cidr(text: &str) -> Result<IpNet, &'static str> {
    cidr(text, 8..=24).ok_or("must be an IPv4 range between a /8 and a /24, such as 10.244.0.0/16")
}

/// kubeadm refuses other sizes.
pub(super) fn service_cidr(text: &str) -> Result<IpNet, &'static str> {
    cidr(text, 12..=28).ok_or("must be an IPv4 range between a /12 and a /28, such as 10.96.0.0/12")
}

fn cidr(text: &str, prefixes: RangeInclusive<u8>) -> Option<IpNet> {
    let range: Ipv4Net = text.trim().parse().ok()?;
    prefixes.contains(&range.prefix_len()).then(|| range.trunc().into())
}

/// An address, and the length of its subnet's prefix if that was given.
pub(super) fn endpoint(text: &str) -> Result<(Ipv4Addr, Option<u8>), &'static str> {
    let with_prefix = text.trim().parse().map(|net: Ipv4Net| (net.addr(), Some(net.prefix_len())));
    with_prefix.or_else(|_| address(text).map(|address| (address, None)))
}

/// `FIRST-LAST`, with the subnet of both.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Addresses {
    pub first: Ipv4Addr,
    pub last: Ipv4Addr,
    pub prefix: u8,
}

pub(super) fn addresses(text: &str) -> Result<Addresses, &'static str> {
    const MEND: &str = "must be FIRST-LAST/PREFIX within one subnet, such as 192.0.2.20-192.0.2.39/24";
    let (range, prefix) = text.split_once('/').ok_or(MEND)?;
    let ((first, last), prefix) =
        (first_and_last(range).ok_or(MEND)?, prefix.trim().parse().map_err(|_| MEND)?);
    let subnet = Ipv4Net::new(first, prefix).map_err(|_| MEND)?;
    subnet.contains(&last).then_some(Addresses { first, last, prefix }).ok_or(MEND)
}

/// Addresses for Services, as they were written and as their first and last.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct ServiceRange {
    pub text: String,
    pub addresses: RangeInclusive<Ipv4Addr>,
}

pub(super) fn service_range(text: &str) -> Result<ServiceRange, &'static str> {
    let whole = text.trim().parse().ok().map(|net: Ipv4Net| (net.network(), net.broadcast()));
    let (first, last) = whole
        .or_else(|| first_and_last(text))
        .ok_or("must be FIRST-LAST or a CIDR, such as 192.0.2.40-192.0.2.49")?;
    Ok(ServiceRange { text: text.replace(char::is_whitespace, ""), addresses: first..=last })
}

pub(super) fn first_and_last(text: &str) -> Option<(Ipv4Addr, Ipv4Addr)> {
    let (first, last) = text.split_once('-')?;
    address(first).ok().zip(address(last).ok()).filter(|(first, last)| first <= last)
}

pub(super) fn control_planes(text: &str) -> Result<u32, String> {
    let count = number(text, 0..=MAX_MACHINES)?;
    (count % 2 == 1).then_some(count).ok_or("must be odd, such as 1 or 3, since etcd needs a majority".into())
}

pub(super) fn workers(text: &str) -> Result<u32, String> {
    number(text, 0..=MAX_MACHINES)
}

pub(super) fn memory_mib(text: &str) -> Result<u64, String> {
    Size(text.into()).bytes().map(|bytes| bytes / MIB)
}

pub(super) fn disk_gib(text: &str) -> Result<u64, String> {
    Size(text.into()).bytes().map(|bytes| bytes.div_ceil(GIB))
}

/// The guests' programs get the text as it is, and are stricter than a browser.
pub(super) fn url(text: &str) -> Result<String, &'static str> {
    let (scheme, rest) = text.trim().split_once("://").unwrap_or_default();
    let url = format!("{}://{rest}", scheme.to_lowercase());
    let is_web = Url::parse(&url).is_ok_and(|url| ["http", "https"].contains(&url.scheme()));
    (is_web && !url.contains(char::is_whitespace))
        .then_some(url)
        .ok_or("must be an http:// or https:// URL, without spaces")
}

/// The last part of a path or URL, which can be shown: the rest may hold a password or a token.
pub(super) fn file_name(source: &str) -> &str {
    source.split(['?', '#']).next().unwrap_or_default().rsplit(['/', '\\', '@']).next().unwrap_or_default()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Version {
    pub minor: u32,
    patch: u32,
}

impl FromStr for Version {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let numbers = text
            .trim()
            .trim_start_matches(['v', 'V'])
            .strip_prefix("1.")
            .and_then(|rest| rest.split_once('.'));
        let version = numbers
            .and_then(|(minor, patch)| Some(Self { minor: minor.parse().ok()?, patch: patch.parse().ok()? }));
        version.ok_or("must be a whole version of Kubernetes, such as v1.34.3")
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "v1.{}.{}", self.minor, self.patch)
    }
}

/// The public keys in `text`, one to a line. The error never quotes it: it may be a private key.
pub(super) fn public_keys(text: &str) -> Result<Vec<String>, &'static str> {
    let lines = text.lines().map(|line| line.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}'));
    let keys: Vec<_> =
        lines.filter(|line| !line.is_empty() && !line.starts_with('#')).map(str::to_owned).collect();
    // Options or the key's type come first.
    let is_key = |line: &String| line.split_whitespace().skip(1).any(|word| word.starts_with("AAAA"));
    if keys.is_empty() || !keys.iter().all(is_key) || text.contains("PRIVATE KEY") {
        return Err("must be a public key, or a file of them such as ~/.ssh/id_ed25519.pub");
    }
    Ok(keys)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_as_people_type_them() {
        assert_eq!(cluster_name(" Demo-1\n").unwrap(), "demo-1");
        assert_eq!(["4G", "4gi", " 4096Mi"].map(memory_mib), [Ok(4096), Ok(4096), Ok(4096)]);
        assert_eq!(
            ["1.34.3", " V1.34.3\r"].map(|text| text.parse::<Version>().unwrap().to_string()),
            ["v1.34.3"; 2]
        );
        assert_eq!(addresses("192.0.2.20 - 192.0.2.39 /24"), addresses("192.0.2.20-192.0.2.39/24"));
        assert_eq!((url(" HTTP://m.example\n").unwrap(), vlan(" 5")), ("http://m.example".into(), Ok(5)));
        assert_eq!(endpoint("192.0.2.10/24").unwrap().1, Some(24));
        assert_eq!(
            service_range("192.0.2.40/29").unwrap().addresses,
            service_range("192.0.2.40 - 192.0.2.47").unwrap().addresses
        );
        let keys =
            public_keys("\u{feff}ssh-ed25519 AAAAC3 me: #1\r\n\r\n# old\r\nssh-rsa AAAAB3\r\n").unwrap();
        assert_eq!(keys, ["ssh-ed25519 AAAAC3 me: #1", "ssh-rsa AAAAB3"]);
    }

    #[test]
    fn values_that_cannot_work_are_refused() {
        for name in ["", "-a", "a.b", "a/b", &"a".repeat(41)] {
            assert!(cluster_name(name).is_err(), "{name}");
        }
        for range in
            ["192.0.2.20-192.0.2.39", "192.0.2.39-192.0.2.20/24", "192.0.2.20-192.0.3.39/24", "192.0.2.0/24"]
        {
            assert!(addresses(range).is_err(), "{range}");
        }
        assert!(control_planes("2").is_err() && control_planes("0").is_err());
        assert!(memory_mib("4096").is_err() && "1.34".parse::<Version>().is_err());
        assert!(public_keys("-----BEGIN OPENSSH PRIVATE KEY-----\nAAAA b\n").is_err());
    }
}
