//! HAProxy's config. Only addresses and numbers go into it.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use sha2::{Digest, Sha256};

/// With [`MAX_BACKENDS`], keeps a config within the 64 KiB that Proxmox passes to a guest's command.
pub const MAX_ADDITIONAL_PORTS: usize = 16;
pub const MAX_BACKENDS: usize = 32;

const SSH_PORT: u16 = 22;

/// Watches are quiet for long, so keep-alives find dead peers, not time-outs. A new process takes every
/// backend for healthy until its first check; redispatching hides that from clients.
const PREAMBLE: &str = "\
# Written by capve, which replaces it whenever the control plane changes.
global
  maxconn 8000
  log stdout format short daemon notice
  stats socket unix@admin.sock mode 600 level admin expose-fd listeners

defaults
  mode tcp
  log global
  balance leastconn
  option tcpka
  option redispatch 1
  retries 3
  timeout connect 2s
  timeout check 5s
  timeout client 24h
  timeout server 24h
  timeout client-fin 30s
  default-server check inter 1s fall 3 rise 2 on-marked-down shutdown-sessions
";

/// Distributions that turn anonymous access off answer 401 or 403, which still shows a live API server.
/// The check sends no secret and has no CA to verify against.
const API_CHECK: &str = "  option httpchk GET /readyz
  http-check expect status 200,401,403
  default-server check-ssl verify none
";

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Error {
    #[error("{0} has port 0; use one from 1 to 65535")]
    PortZero(&'static str),
    #[error("{0} has port 22, where the load balancer's own SSH server listens; use another")]
    SshPort(&'static str),
    #[error("loadBalancer.additionalPorts has {0} ports; list at most {MAX_ADDITIONAL_PORTS}")]
    TooManyPorts(usize),
    #[error("the control plane has {0} addresses; the load balancer takes at most {MAX_BACKENDS}")]
    TooManyBackends(usize),
}

/// A rendered config. Equal inputs, in any order, give an equal one.
#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    text: String,
    digest: String,
}

impl Config {
    /// Forwards `endpoint` to `api_port` of each backend, and each additional port to the same port.
    pub fn new(
        endpoint: SocketAddr,
        api_port: u16,
        additional_ports: &[u16],
        backends: &[IpAddr],
    ) -> Result<Self, Error> {
        let ports: BTreeSet<u16> =
            additional_ports.iter().copied().filter(|&port| port != endpoint.port()).collect();
        let backends: BTreeSet<IpAddr> = backends.iter().copied().collect();
        check_port("controlPlaneEndpoint", endpoint.port())?;
        ports.iter().try_for_each(|&port| check_port("loadBalancer.additionalPorts", port))?;
        if api_port == 0 {
            return Err(Error::PortZero("the Cluster's clusterNetwork.apiServerPort"));
        }
        if ports.len() > MAX_ADDITIONAL_PORTS {
            return Err(Error::TooManyPorts(ports.len()));
        }
        if backends.len() > MAX_BACKENDS {
            return Err(Error::TooManyBackends(backends.len()));
        }

        let mut text = format!("{PREAMBLE}\nlisten api\n  bind {endpoint}\n{API_CHECK}");
        text += &servers(&backends, api_port);
        for port in ports {
            text += &format!("\nlisten port-{port}\n  bind {}\n", SocketAddr::new(endpoint.ip(), port));
            text += &servers(&backends, port);
        }
        let digest = hex::encode(&Sha256::digest(&text)[..8]);
        // HAProxy itself says which config it runs, since the file on disk may never have been loaded.
        text += &format!(
            "\nfrontend status\n  mode http\n  bind unix@status.sock mode 600\n  \
             http-request return status 200 content-type text/plain lf-string \"{digest} %[nbsrv(api)]\\n\"\n"
        );
        Ok(Self { text, digest })
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    /// What a load balancer that runs this config [replies](super::Reply::Serving).
    pub fn digest(&self) -> &str {
        &self.digest
    }
}

fn check_port(field: &'static str, port: u16) -> Result<(), Error> {
    match port {
        0 => Err(Error::PortZero(field)),
        SSH_PORT => Err(Error::SshPort(field)),
        _ => Ok(()),
    }
}

fn servers(backends: &BTreeSet<IpAddr>, port: u16) -> String {
    let line = |(number, &address)| format!("  server cp{number} {}\n", SocketAddr::new(address, port));
    (1..).zip(backends).map(line).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config(ports: &[u16], backends: &[u8]) -> Result<Config, Error> {
        let backends: Vec<_> = backends.iter().map(|&last| IpAddr::from([192, 0, 2, last])).collect();
        Config::new(SocketAddr::from(([192, 0, 2, 100], 443)), 6443, ports, &backends)
    }

    #[test]
    fn only_a_real_change_changes_the_digest() {
        let digest = |ports, backends| config(ports, backends).unwrap().digest;
        assert_eq!(digest(&[80, 9345], &[1, 2]), digest(&[9345, 443, 80, 80], &[2, 1, 2]));
        assert_ne!(digest(&[80], &[1, 2]), digest(&[80], &[1, 3]));
        assert_ne!(digest(&[80], &[1, 2]), digest(&[81], &[1, 2]));
    }

    #[test]
    fn what_cannot_work_is_refused() {
        assert_eq!(config(&[0], &[]), Err(Error::PortZero("loadBalancer.additionalPorts")));
        assert_eq!(config(&[22], &[]), Err(Error::SshPort("loadBalancer.additionalPorts")));
        assert_eq!(config(&Vec::from_iter(100..117), &[]), Err(Error::TooManyPorts(17)));
        assert_eq!(config(&[], &Vec::from_iter(1..=33)), Err(Error::TooManyBackends(33)));
    }

    #[test]
    fn the_largest_config_fits_in_one_request_to_proxmox() {
        let address = |n| IpAddr::from([0xfdff, 0xffff, 0xffff, 0xffff, 0xffff, 0xffff, 0xffff, 0xf000 + n]);
        let backends = Vec::from_iter((1..=MAX_BACKENDS as u16).map(address));
        let ports = Vec::from_iter((60000..).take(MAX_ADDITIONAL_PORTS));
        let config = Config::new(SocketAddr::new(address(0), 50000), 50000, &ports, &backends).unwrap();
        let encoded: usize = form_urlencoded::byte_serialize(config.text.as_bytes()).map(str::len).sum();
        assert!(encoded < 60 << 10, "{encoded}");
    }
}
