//! Real HAProxy runs the load balancer's configs, driven by the script that its guest gets.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream};
use std::os::unix::process::CommandExt;
use std::process::{self, Child, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use capve::load_balancer::{Command, Config, MAX_ADDITIONAL_PORTS, MAX_BACKENDS, Reply, SCRIPT};
use rustls::{ServerConfig, ServerConnection, StreamOwned};
use tempfile::TempDir;

const PATIENCE: Duration = Duration::from_secs(60);

/// Each test has a /24 of the loopback network to itself.
fn loopback(test: u8, host: u8) -> IpAddr {
    Ipv4Addr::new(127, 80, test, host).into()
}

fn free_port(address: IpAddr) -> Result<u16> {
    Ok(TcpListener::bind((address, 0))?.local_addr()?.port())
}

fn eventually<T>(mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match attempt() {
            Err(_) if Instant::now() < deadline => thread::sleep(Duration::from_millis(50)),
            outcome => return outcome,
        }
    }
}

fn is_installed() -> bool {
    let found =
        process::Command::new("sh").args(["-c", "PATH=$PATH:/usr/sbin; haproxy -v && curl -V"]).output();
    let found = found.is_ok_and(|output| output.status.success());
    if !found {
        // Past the test harness, which hides what a passing test prints.
        let _ = writeln!(std::io::stderr(), "SKIPPED: this test needs haproxy and curl");
    }
    found
}

struct LoadBalancer {
    folder: TempDir,
    haproxy: Child,
}

impl LoadBalancer {
    fn start(config: &Config) -> Result<Self> {
        let folder = TempDir::new()?;
        fs::write(folder.path().join("haproxy.cfg"), config.text())?;
        let log = folder.path().join("log");
        let mut run = script(&folder);
        let haproxy =
            run.arg("run").process_group(0).stdout(Stdio::null()).stderr(File::create(&log)?).spawn()?;
        let load_balancer = Self { folder, haproxy };
        eventually(|| serves(load_balancer.run(Command::probe())?, config))
            .with_context(|| fs::read_to_string(log).unwrap_or_default())?;
        Ok(load_balancer)
    }

    fn run(&self, Command { argv, input }: Command) -> Result<Reply> {
        let mut script = script(&self.folder);
        script.args(&argv[1..]).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = script.spawn()?;
        child.stdin.take().expect("it is piped").write_all(input.unwrap_or_default().as_bytes())?;
        let output = child.wait_with_output()?;
        let [stdout, stderr] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
        Ok(Reply::read(output.status.code().unwrap_or(-1).into(), &stdout, &stderr))
    }

    fn apply(&self, config: &Config) -> Result<()> {
        serves(self.run(Command::apply(config))?, config)
    }

    fn wait_for_healthy(&self, count: usize) -> Result<()> {
        eventually(|| {
            let reply = self.run(Command::probe())?;
            ensure!(
                matches!(reply, Reply::Serving { healthy_backends, .. } if healthy_backends == count),
                "{reply:?}"
            );
            Ok(())
        })
    }

    fn kill(&mut self) {
        let group = format!("kill -KILL -{}", self.haproxy.id());
        if let Ok(None) = self.haproxy.try_wait() {
            let _ = process::Command::new("sh").args(["-c", &group]).status();
            let _ = self.haproxy.wait();
        }
    }
}

impl Drop for LoadBalancer {
    fn drop(&mut self) {
        self.kill();
    }
}

fn script(folder: &TempDir) -> process::Command {
    let mut script = process::Command::new("sh");
    script.args(["-c", SCRIPT, "capve-haproxy"]);
    script.env("CAPVE_CONFIG_DIR", folder.path()).env("CAPVE_RUNTIME_DIR", folder.path());
    script
}

fn serves(reply: Reply, config: &Config) -> Result<()> {
    ensure!(matches!(&reply, Reply::Serving { digest, .. } if digest == config.digest()), "{reply:?}");
    Ok(())
}

/// A backend that answers each line with its own address. A TLS client, as HAProxy's check of an API server is,
/// gets the HTTP status that the returned cell holds.
fn backend(address: IpAddr, port: u16) -> Result<Arc<AtomicU16>> {
    let certified = rcgen::generate_simple_self_signed(["backend".to_owned()])?;
    #[expect(deprecated, reason = "ring is the only provider built in")]
    let tls = ServerConfig::builder()
        .with_no_client_auth()
        .with_single_cert(vec![certified.cert.der().clone()], certified.signing_key.into())?;
    let (tls, readyz) = (Arc::new(tls), Arc::new(AtomicU16::new(200)));
    let (listener, cell) = (TcpListener::bind((address, port))?, readyz.clone());
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let (tls, status) = (tls.clone(), readyz.load(Ordering::Relaxed));
            thread::spawn(move || answer(stream, tls, status));
        }
    });
    Ok(cell)
}

fn answer(stream: TcpStream, tls: Arc<ServerConfig>, readyz: u16) -> Result<()> {
    const TLS_HANDSHAKE: u8 = 22;
    let mut first = [0];
    stream.peek(&mut first)?;
    if first == [TLS_HANDSHAKE] {
        let mut stream = StreamOwned::new(ServerConnection::new(tls)?, stream);
        let mut request = [0; 1024];
        let length = stream.read(&mut request)?;
        ensure!(request[..length].starts_with(b"GET /readyz "));
        return Ok(stream.write_all(format!("HTTP/1.1 {readyz} X\r\ncontent-length: 0\r\n\r\n").as_bytes())?);
    }
    for line in BufReader::new(&stream).lines() {
        line?;
        (&stream).write_all(format!("{}\n", stream.local_addr()?).as_bytes())?;
    }
    Ok(())
}

/// The backend at the other end of a connection.
fn ask(mut stream: &TcpStream) -> Result<SocketAddr> {
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.write_all(b"who\n")?;
    let mut line = String::new();
    BufReader::new(stream).read_line(&mut line)?;
    Ok(line.trim().parse()?)
}

fn reach(endpoint: SocketAddr) -> Result<SocketAddr> {
    ask(&TcpStream::connect(endpoint)?)
}

#[test]
fn haproxy_accepts_every_shape_of_config_without_a_warning() -> Result<()> {
    if !is_installed() {
        return Ok(());
    }
    let folder = TempDir::new()?;
    let file = folder.path().join("haproxy.cfg");
    let ports = Vec::from_iter((9000..).take(MAX_ADDITIONAL_PORTS));
    let of_either_family =
        |n: u8| if n.is_multiple_of(2) { loopback(1, n) } else { Ipv6Addr::from(u128::from(n)).into() };
    let backends = Vec::from_iter((1..).take(MAX_BACKENDS).map(of_either_family));
    for endpoint in ["127.80.1.100:6443", "[::1]:443"] {
        for (ports, backends) in
            [(&[][..], &[][..]), (&ports, &[]), (&[], &backends[..1]), (&ports, &backends)]
        {
            fs::write(&file, Config::new(endpoint.parse()?, 6443, ports, backends)?.text())?;
            let check = "PATH=$PATH:/usr/sbin; haproxy -c -dW -f \"$0\"";
            let output = process::Command::new("sh").args(["-c", check]).arg(&file).output()?;
            ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        }
    }
    Ok(())
}

#[test]
fn traffic_follows_the_backends_and_no_connection_is_dropped() -> Result<()> {
    if !is_installed() {
        return Ok(());
    }
    let [front, old, new] = [100, 1, 2].map(|host| loopback(2, host));
    let (api, extra) = (SocketAddr::new(front, 16444), SocketAddr::new(front, 19345));
    let config = |backends: &[IpAddr]| Config::new(api, 16443, &[extra.port()], backends);
    for address in [old, new] {
        backend(address, 16443)?;
        backend(address, extra.port())?;
    }
    let load_balancer = LoadBalancer::start(&config(&[])?)?;
    load_balancer.wait_for_healthy(0)?;

    load_balancer.apply(&config(&[old])?)?;
    // The first worker has no backends, and may accept for a moment longer.
    let watch = eventually(|| {
        let watch = TcpStream::connect(api)?;
        assert_eq!(ask(&watch)?, SocketAddr::new(old, 16443));
        assert_eq!(reach(extra)?, SocketAddr::new(old, extra.port()));
        Ok(watch)
    })?;

    // The third backend has an address but no API server yet, as a machine that is still joining.
    let changes = [config(&[old, new])?, config(&[old, new, loopback(2, 3)])?, config(&[new])?];
    thread::scope(|scope| {
        let changing = scope.spawn(|| changes.iter().try_for_each(|config| load_balancer.apply(config)));
        while !changing.is_finished() {
            reach(api)?;
            thread::sleep(Duration::from_millis(2));
        }
        changing.join().expect("it does not panic")
    })?;

    eventually(|| {
        ensure!(reach(api)?.ip() == new && reach(extra)?.ip() == new, "the old worker still accepts");
        Ok(())
    })?;
    assert_eq!(ask(&watch)?.ip(), old);
    Ok(())
}

#[test]
fn only_ready_api_servers_get_traffic() -> Result<()> {
    if !is_installed() {
        return Ok(());
    }
    let [front, sick, shy] = [100, 1, 2].map(|host| loopback(3, host));
    let api = SocketAddr::new(front, 16443);
    let readyz = backend(sick, api.port())?;
    readyz.store(500, Ordering::Relaxed);
    backend(shy, api.port())?.store(401, Ordering::Relaxed);
    let load_balancer = LoadBalancer::start(&Config::new(api, api.port(), &[], &[sick, shy])?)?;

    load_balancer.wait_for_healthy(1)?;
    for _ in 0..6 {
        assert_eq!(reach(api)?.ip(), shy);
    }
    readyz.store(200, Ordering::Relaxed);
    load_balancer.wait_for_healthy(2)
}

#[test]
fn an_ipv6_endpoint_carries_traffic() -> Result<()> {
    let address = IpAddr::from(Ipv6Addr::LOCALHOST);
    if !is_installed() {
        return Ok(());
    }
    let Ok(port) = free_port(address) else {
        return Ok(writeln!(std::io::stderr(), "SKIPPED: this machine has no IPv6")?);
    };
    backend(address, port)?;
    let endpoint = SocketAddr::new(address, free_port(address)?);
    let _load_balancer = LoadBalancer::start(&Config::new(endpoint, port, &[], &[address])?)?;
    assert_eq!(reach(endpoint)?, SocketAddr::new(address, port));
    Ok(())
}

#[test]
fn a_config_that_cannot_be_loaded_leaves_the_old_one_serving() -> Result<()> {
    if !is_installed() {
        return Ok(());
    }
    let (api, server) = (SocketAddr::new(loopback(4, 100), 16443), loopback(4, 1));
    backend(server, api.port())?;
    let good = Config::new(api, api.port(), &[], &[server])?;
    let mut load_balancer = LoadBalancer::start(&good)?;
    let taken = TcpListener::bind((api.ip(), 0))?;
    let clashing = Config::new(api, api.port(), &[taken.local_addr()?.port()], &[server])?;
    let garbled = Command { input: Some("nonsense\n".into()), ..Command::apply(&clashing) };

    for (command, reason) in [(garbled, "nonsense"), (Command::apply(&clashing), "ports taken")] {
        let reply = load_balancer.run(command)?;
        assert!(matches!(&reply, Reply::Rejected(why) if why.contains(reason)), "{reply:?}");
        eventually(|| serves(load_balancer.run(Command::probe())?, &good))?;
        assert_eq!(fs::read_to_string(load_balancer.folder.path().join("haproxy.cfg"))?, good.text());
        assert_eq!(reach(api)?.ip(), server);
    }

    load_balancer.kill();
    assert!(matches!(load_balancer.run(Command::probe())?, Reply::NotServing(_)));
    Ok(())
}
