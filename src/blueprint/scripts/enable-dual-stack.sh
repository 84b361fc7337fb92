#!/bin/sh
set -eu
echo 'net.ipv6.conf.all.forwarding = 1' >/etc/sysctl.d/90-kubernetes-ipv6.conf
systemctl restart systemd-sysctl
# Left to itself the kubelet reports one address family only.
address() { ip -o "$1" address show scope global permanent | awk -F '[ /]+' 'NR == 1 { print $4 }'; }
echo "KUBELET_EXTRA_ARGS=--node-ip=$(address -4),$(address -6)" >/etc/default/kubelet
