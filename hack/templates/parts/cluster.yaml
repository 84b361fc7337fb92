# The frame of a cluster without a ClusterClass. Other parts add its control plane and workers.

#define file
apiVersion: cluster.x-k8s.io/v1beta2
kind: Cluster
metadata:
  name: "${CLUSTER_NAME}"
spec:
  #insert cluster-network
  infrastructureRef:
    apiGroup: infrastructure.cluster.x-k8s.io
    kind: PveCluster
    name: "${CLUSTER_NAME}"
  controlPlaneRef:
    apiGroup: controlplane.cluster.x-k8s.io
    #insert control-plane-kind
    name: "${CLUSTER_NAME}-control-plane"
---
apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1
kind: PveCluster
metadata:
  name: "${CLUSTER_NAME}"
spec:
  #insert pve-cluster
#insert cluster-objects
---
apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1
kind: PveMachineTemplate
metadata:
  name: "${CLUSTER_NAME}-control-plane"
spec:
  template:
    spec:
      #insert machine
#insert control-plane
#insert workers
---
apiVersion: cluster.x-k8s.io/v1beta2
kind: MachineHealthCheck
metadata:
  name: "${CLUSTER_NAME}-control-plane"
spec:
  clusterName: "${CLUSTER_NAME}"
  selector:
    matchExpressions:
      - key: cluster.x-k8s.io/control-plane
        operator: Exists
  #insert checks
---
apiVersion: cluster.x-k8s.io/v1beta2
kind: MachineHealthCheck
metadata:
  name: "${CLUSTER_NAME}-workers"
spec:
  clusterName: "${CLUSTER_NAME}"
  selector:
    matchExpressions:
      - key: cluster.x-k8s.io/control-plane
        operator: DoesNotExist
  #insert checks
