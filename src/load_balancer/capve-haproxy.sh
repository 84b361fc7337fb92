#!/bin/sh
# Runs HAProxy for capve.
#
#   status          print the digest of the config being served, and the number of healthy API servers
#   apply DIGEST    load the config on standard input, then print the status; exit 3 if the old one stays
#   install DIGEST  set everything up at first boot, then print the status
#   run             be the service
set -eu
PATH=$PATH:/usr/sbin:/sbin
config=${CAPVE_CONFIG_DIR:-/etc/capve-haproxy}/haproxy.cfg
runtime=${CAPVE_RUNTIME_DIR:-/run/capve-haproxy}

fail() {
  echo "error: $2" >&2
  exit "$1"
}

has() { command -v "$1" >/dev/null; }

status() { curl -q -fs --noproxy '*' --max-time 2 --unix-socket "$runtime/status.sock" http://localhost/; }

# Waits up to $2 seconds for the config with digest $1 to be served.
await() {
  deadline=$(($(date +%s) + $2))
  until status | grep "^$1 "; do
    [ "$(date +%s)" -le "$deadline" ] || return 1
    sleep 0.05
  done
}

apply() {
  exec 9>"$config.lock"
  flock 9
  umask 022
  cat >"$config.new"
  serving=$(status) || fail 1 "HAProxy does not answer"
  if [ "${serving% *}" = "$1" ]; then
    echo "$serving"
    return
  fi
  haproxy -c -f "$config.new" >&2 || fail 3 "the config is not valid"
  cp "$config" "$config.old"
  sync "$config.new"
  mv "$config.new" "$config"
  # The master hands its listening sockets to a new worker, and the old worker finishes its connections.
  kill -USR2 "$(cat "$runtime/haproxy.pid")"
  await "$1" 15 && return
  mv "$config.old" "$config"
  # In case the new one was only slow: what is served must be what a restart would serve.
  kill -USR2 "$(cat "$runtime/haproxy.pid")"
  fail 3 "HAProxy did not load the config; is one of its ports taken? See journalctl -u capve-haproxy"
}

install_packages() {
  has apt-get || fail 1 "the load balancer's image must be Debian or Ubuntu, or have haproxy and curl"
  for pause in 0 5 15; do
    sleep "$pause"
    apt-get -q update || true
    DEBIAN_FRONTEND=noninteractive apt-get -qy -o DPkg::Lock::Timeout=120 --no-install-recommends \
      install haproxy curl && return
  done
  fail 1 "cannot install haproxy; the load balancer needs a gateway and nameservers that reach a package mirror"
}

install() {
  { has haproxy && has curl; } || install_packages
  systemctl --quiet disable --now haproxy.service 2>/dev/null || true
  sysctl -q -p /etc/sysctl.d/90-capve-haproxy.conf
  systemctl --quiet enable --now capve-haproxy.service
  await "$1" 30 && return
  journalctl --no-pager --output=cat --lines=20 --unit=capve-haproxy.service >&2
  fail 1 "HAProxy did not start"
}

case ${1-} in
status) status || fail 1 "HAProxy does not answer" ;;
apply) apply "$2" ;;
install) install "$2" ;;
run) cd "$runtime" && exec haproxy -W -db -f "$config" -p haproxy.pid ;;
*) fail 2 "usage: $0 status | apply DIGEST | install DIGEST | run" ;;
esac
