# Static IPv4 addresses from the in-cluster IPAM provider.

#define cluster-options
nameservers: ${DNS_SERVERS}

#define pools
- apiGroup: ipam.cluster.x-k8s.io
  kind: InClusterIPPool
  name: "${CLUSTER_NAME}-ipv4"

#define cluster-objects
---
apiVersion: ipam.cluster.x-k8s.io/v1alpha2
kind: InClusterIPPool
metadata:
  name: "${CLUSTER_NAME}-ipv4"
  labels:
    cluster.x-k8s.io/cluster-name: "${CLUSTER_NAME}"
spec:
  addresses: ${NODE_IP_RANGES}
  excludedAddresses: ["${CONTROL_PLANE_ENDPOINT_IP}"]
  prefix: ${IP_PREFIX}
  gateway: "${GATEWAY}"
