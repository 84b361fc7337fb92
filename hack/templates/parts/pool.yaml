# kubeadm workers as a MachinePool.

#define workers
---
apiVersion: cluster.x-k8s.io/v1beta2
kind: MachinePool
metadata:
  name: "${CLUSTER_NAME}-workers"
spec:
  clusterName: "${CLUSTER_NAME}"
  replicas: ${WORKER_MACHINE_COUNT:=0}
  template:
    spec:
      clusterName: "${CLUSTER_NAME}"
      #insert version
      bootstrap:
        configRef:
          apiGroup: bootstrap.cluster.x-k8s.io
          kind: KubeadmConfig
          name: "${CLUSTER_NAME}-workers"
      infrastructureRef:
        apiGroup: infrastructure.cluster.x-k8s.io
        kind: PveMachinePool
        name: "${CLUSTER_NAME}-workers"
---
apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1
kind: PveMachinePool
metadata:
  name: "${CLUSTER_NAME}-workers"
spec:
  template:
    #insert machine
---
apiVersion: bootstrap.cluster.x-k8s.io/v1beta2
kind: KubeadmConfig
metadata:
  name: "${CLUSTER_NAME}-workers"
spec:
  #insert worker-config
  users:
    #insert users
