//! Runs of IP addresses, in the three forms that pools take: a CIDR, `first-last`, or one address.

use std::{fmt, net::IpAddr};

use ipnet::IpNet;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Span {
    pub first: IpAddr,
    pub last: IpAddr,
}

impl Span {
    pub fn parse(text: &str) -> Option<Self> {
        if let Ok(network) = text.trim().parse::<IpNet>() {
            return Some(network.into());
        }
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        let (first, last): (IpAddr, IpAddr) = (first.trim().parse().ok()?, last.trim().parse().ok()?);
        (first.is_ipv4() == last.is_ipv4() && first <= last).then_some(Self { first, last })
    }

    pub fn covers(self, other: impl Into<Self>) -> bool {
        let other = other.into();
        self.first <= other.first && other.last <= self.last
    }

    pub fn overlaps(self, other: impl Into<Self>) -> bool {
        let other = other.into();
        self.first <= other.last && other.first <= self.last
    }

    pub fn size(self) -> u128 {
        (number(self.last) - number(self.first)).saturating_add(1)
    }

    /// What is left below and above `hole`.
    pub fn without(self, hole: Self) -> Vec<Self> {
        if !self.overlaps(hole) {
            return vec![self];
        }
        let address = |number: u128| match self.first {
            IpAddr::V4(_) => IpAddr::from((number as u32).to_be_bytes()),
            IpAddr::V6(_) => IpAddr::from(number.to_be_bytes()),
        };
        let below = (self.first < hole.first).then(|| Self { last: address(number(hole.first) - 1), ..self });
        let above = (hole.last < self.last).then(|| Self { first: address(number(hole.last) + 1), ..self });
        below.into_iter().chain(above).collect()
    }
}

fn number(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => address.to_bits().into(),
        IpAddr::V6(address) => address.to_bits(),
    }
}

impl From<IpNet> for Span {
    fn from(network: IpNet) -> Self {
        Self { first: network.network(), last: network.broadcast() }
    }
}

impl From<IpAddr> for Span {
    fn from(address: IpAddr) -> Self {
        Self { first: address, last: address }
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.first == self.last {
            write!(f, "{}", self.first)
        } else {
            write!(f, "{}-{}", self.first, self.last)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_are_read_in_each_form_that_pools_take() {
        let address: IpAddr = "192.0.2.10".parse().unwrap();
        let contains = |range| Span::parse(range).is_some_and(|span| span.covers(address));
        for range in ["192.0.2.0/24", "192.0.2.9 - 192.0.2.10", "192.0.2.10"] {
            assert!(contains(range), "{range}");
        }
        for range in ["192.0.2.0/29", "192.0.2.11-192.0.2.100", "::1-ffff::", "::/0", "a-b", "192.0.2.1-::1"]
        {
            assert!(!contains(range), "{range}");
        }
    }

    #[test]
    fn a_hole_leaves_what_is_around_it() {
        for (hole, expected) in [
            ("192.0.2.3", &["192.0.2.0-192.0.2.2", "192.0.2.4-192.0.2.7"][..]),
            ("192.0.2.1-192.0.2.9", &["192.0.2.0"]),
            ("0.0.0.0/0", &[]),
            ("::/0", &["192.0.2.0-192.0.2.7"]),
        ] {
            let left = Span::parse("192.0.2.0/29").unwrap().without(Span::parse(hole).unwrap());
            assert_eq!(Vec::from_iter(left.iter().map(Span::to_string)), expected, "{hole}");
        }
    }
}
