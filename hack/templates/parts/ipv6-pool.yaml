# IPv6 beside IPv4, for machines, pods and services.

#define pod-ranges
- "${POD_CIDR_IPV6:=fd00:10:244::/56}"

#define service-ranges
- "${SERVICE_CIDR_IPV6:=fd00:10:96::/112}"

#define pools
- apiGroup: ipam.cluster.x-k8s.io
  kind: InClusterIPPool
  name: "${CLUSTER_NAME}-ipv6"

#define cluster-objects
---
apiVersion: ipam.cluster.x-k8s.io/v1alpha2
kind: InClusterIPPool
metadata:
  name: "${CLUSTER_NAME}-ipv6"
  labels:
    cluster.x-k8s.io/cluster-name: "${CLUSTER_NAME}"
spec:
  addresses: ${NODE_IPV6_RANGES}
  prefix: ${IPV6_PREFIX}
  gateway: "${IPV6_GATEWAY}"

#define files
- path: /usr/local/sbin/enable-dual-stack
  permissions: "0755"
  content: |
    #!/bin/sh
    set -eu
    echo 'net.ipv6.conf.all.forwarding = 1' >/etc/sysctl.d/90-kubernetes-ipv6.conf
    systemctl restart systemd-sysctl
    # Left to itself the kubelet reports one address family only.
    address() { ip -o "$1" address show scope global permanent | awk -F '[ /]+' 'NR == 1 { print $4 }'; }
    echo "KUBELET_EXTRA_ARGS=--node-ip=$(address -4),$(address -6)" >/etc/default/kubelet

#define commands
- /usr/local/sbin/enable-dual-stack || exit 1
