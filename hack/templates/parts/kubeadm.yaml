# Bootstrap and control plane by kubeadm.

#define control-plane-kind
kind: KubeadmControlPlane

#define control-plane
---
apiVersion: controlplane.cluster.x-k8s.io/v1beta2
kind: KubeadmControlPlane
metadata:
  name: "${CLUSTER_NAME}-control-plane"
spec:
  replicas: ${CONTROL_PLANE_MACHINE_COUNT:=1}
  #insert version
  machineTemplate:
    spec:
      #insert deletion
      infrastructureRef:
        apiGroup: infrastructure.cluster.x-k8s.io
        kind: PveMachineTemplate
        name: "${CLUSTER_NAME}-control-plane"
  kubeadmConfigSpec:
    #insert control-plane-config
    users:
      #insert users
    files:
      #insert files
      #insert endpoint-files

#define control-plane-config
#insert kubeadm-options
initConfiguration:
  #insert node-registration
joinConfiguration:
  #insert node-registration
preKubeadmCommands:
  #insert commands
  #insert endpoint-commands
postKubeadmCommands:
  #insert endpoint-post-commands

#define worker-config-kind
kind: KubeadmConfigTemplate

#define worker-config-template
---
apiVersion: bootstrap.cluster.x-k8s.io/v1beta2
kind: KubeadmConfigTemplate
metadata:
  name: "${CLUSTER_NAME}-workers"
spec:
  template:
    spec:
      #insert worker-config
      users:
        #insert users

#define worker-config
#insert kubeadm-options
joinConfiguration:
  #insert node-registration
files:
  #insert files
preKubeadmCommands:
  #insert commands
