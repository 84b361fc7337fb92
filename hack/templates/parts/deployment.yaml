# Workers as a MachineDeployment.

#define workers
---
apiVersion: cluster.x-k8s.io/v1beta2
kind: MachineDeployment
metadata:
  name: "${CLUSTER_NAME}-workers"
spec:
  clusterName: "${CLUSTER_NAME}"
  replicas: ${WORKER_MACHINE_COUNT:=0}
  selector:
    matchLabels:
      cluster.x-k8s.io/deployment-name: "${CLUSTER_NAME}-workers"
  template:
    metadata:
      labels:
        cluster.x-k8s.io/deployment-name: "${CLUSTER_NAME}-workers"
    spec:
      clusterName: "${CLUSTER_NAME}"
      #insert version
      #insert deletion
      bootstrap:
        configRef:
          apiGroup: bootstrap.cluster.x-k8s.io
          #insert worker-config-kind
          name: "${CLUSTER_NAME}-workers"
      infrastructureRef:
        apiGroup: infrastructure.cluster.x-k8s.io
        kind: PveMachineTemplate
        name: "${CLUSTER_NAME}-workers"
---
apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1
kind: PveMachineTemplate
metadata:
  name: "${CLUSTER_NAME}-workers"
spec:
  template:
    spec:
      #insert machine
#insert worker-config-template
