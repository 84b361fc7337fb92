#!/bin/sh
# Takes out of a guest all that is its own, so that each clone of it makes its own at first boot.
# It runs as a unit that outlasts cloud-init, and leaves its exit status in /run/capve-sealed.
exec >/run/capve-seal.log 2>&1
trap 'echo $? >/run/capve-sealed.new && mv /run/capve-sealed.new /run/capve-sealed' EXIT
set -eu
cloud-init status --wait || true
# An upgrade that runs by itself would hold apt's lock, or be cut off by the shutdown.
systemctl stop apt-daily.timer apt-daily-upgrade.timer || true
while systemctl show --property ActiveState apt-daily.service apt-daily-upgrade.service | grep -q activating; do
  sleep 1
done

# capve may yet read these, and they are links into what is removed.
for file in result status; do
  cp --remove-destination /var/lib/cloud/data/$file.json /run/cloud-init/$file.json || true
done
# Each of these would write again what is removed. Not every image has all of them.
for unit in kubelet containerd systemd-random-seed syslog.socket rsyslog; do
  systemctl stop $unit || true
done
journalctl --relinquish-var || true

cloud-init clean --logs
apt-get clean
rm -rf /etc/ssh/ssh_host_* /var/lib/dbus/machine-id /var/lib/systemd/random-seed /var/lib/systemd/credential.secret \
  /var/lib/containerd/io.containerd.grpc.v1.introspection /var/lib/dhcp/* /var/log/journal/* \
  /etc/netplan/50-cloud-init.yaml /etc/network/interfaces.d/50-cloud-init* /etc/systemd/network/10-cloud-init-*
# A proxy's URL may hold a password. A machine that needs the proxy is given it again.
rm -rf /etc/capve /etc/apt/apt.conf.d/90capve-proxy /etc/systemd/system/containerd.service.d/proxy.conf "$0"
find /var/log -type f -exec truncate --size 0 -- '{}' +
# systemd makes a new id where the file is empty, and may fail to boot where it is missing.
: >/etc/machine-id
sync
