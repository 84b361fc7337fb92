#!/bin/sh
# kubeadm keeps LoadBalancer Services off the control plane, and a cluster without workers has no other Nodes.
set -eu
# Succeeding after kubeadm has failed would hide that failure.
test -f /run/cluster-api/bootstrap-success.complete
for _ in $(seq 30); do
  kubectl --kubeconfig /etc/kubernetes/admin.conf --request-timeout 10s \
    label node "$1" node.kubernetes.io/exclude-from-external-load-balancers- && exit
  sleep 2
done
exit 1
