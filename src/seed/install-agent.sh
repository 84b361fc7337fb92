#!/bin/sh
# Installs and starts the QEMU guest agent, through which capve follows the bootstrap.
# Whatever happens here, the bootstrap goes on: this exits 0, gives up in time, and keeps its errors out of
# cloud-init's logs, where they could be taken for the bootstrap's.
exec </dev/null >>/var/log/capve-guest-agent.log 2>&1

has() { command -v "$1" >/dev/null; }

install_agent() {
  if has apt-get; then
    timeout 60 apt-get -q update
    # Only the download may be cut short: an interrupted dpkg would break the bootstrap's own installs.
    set -- -qy --no-install-recommends -o DPkg::Lock::Timeout=60 install qemu-guest-agent
    timeout 60 apt-get --download-only "$@" && DEBIAN_FRONTEND=noninteractive apt-get "$@"
  elif has dnf; then
    timeout 120 dnf -y --downloadonly install qemu-guest-agent && dnf -y --cacheonly install qemu-guest-agent
  elif has zypper; then
    timeout 120 zypper -n install --download-only qemu-guest-agent && zypper -n --no-refresh install qemu-guest-agent
  elif has apk; then
    timeout 120 apk add qemu-guest-agent
  fi
}

# A second try covers a network that was not quite up.
has qemu-ga || install_agent || { sleep 5 && install_agent; }

if has systemctl; then
  # On later boots udev starts it, on seeing the agent's port.
  timeout 30 systemctl start qemu-guest-agent
elif has rc-service; then
  rc-update add qemu-guest-agent && timeout 30 rc-service qemu-guest-agent start
fi
exit 0
