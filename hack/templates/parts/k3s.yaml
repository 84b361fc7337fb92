# k3s, whose provider downloads it at first boot.

#define version
version: ${KUBERNETES_VERSION:=v1.36.4+k3s1}

#define control-plane-kind
kind: KThreesControlPlane

#define control-plane
---
apiVersion: controlplane.cluster.x-k8s.io/v1beta2
kind: KThreesControlPlane
metadata:
  name: "${CLUSTER_NAME}-control-plane"
spec:
  replicas: ${CONTROL_PLANE_MACHINE_COUNT:=1}
  #insert version
  machineTemplate:
    nodeDeletionTimeout: 5m
    infrastructureRef:
      apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1
      kind: PveMachineTemplate
      name: "${CLUSTER_NAME}-control-plane"
      namespace: "${NAMESPACE}"
  kthreesConfigSpec:
    #insert k3s-config
      - path: /var/lib/rancher/k3s/agent/pod-manifests/kube-vip.yaml
        permissions: "0600"
        content: |
          #insert kube-vip-pod

#define kube-vip-kubeconfig
path: /etc/rancher/k3s/k3s.yaml

#define k3s-config
serverConfig:
  # The default, "external", leaves every Node tainted until a cloud controller is installed.
  cloudProviderName: ""
  disableCloudController: true
  clusterCidr: ${POD_CIDR:=10.244.0.0/16}
  serviceCidr: ${SERVICE_CIDR:=10.96.0.0/12}
agentConfig:
  kubeletArgs:
    - provider-id=proxmox://{{ds.meta_data.instance_id}}
  nodeLabels:
    - topology.kubernetes.io/region={{ds.meta_data.region}}
    - topology.kubernetes.io/zone={{ds.meta_data.zone}}
preK3sCommands:
  - install -d -m 0700 /root/.ssh
  - tr , '\n' </run/ssh-keys | sed 's/^[ "]*//; s/"$//' >>/root/.ssh/authorized_keys
files:
  - path: /run/ssh-keys
    permissions: "0600"
    content: "${VM_SSH_KEYS}"

#define worker-config-kind
kind: KThreesConfigTemplate

#define worker-config-template
---
apiVersion: bootstrap.cluster.x-k8s.io/v1beta2
kind: KThreesConfigTemplate
metadata:
  name: "${CLUSTER_NAME}-workers"
spec:
  template:
    spec:
      #insert k3s-config
