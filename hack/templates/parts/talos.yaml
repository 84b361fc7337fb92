# Talos, with its own endpoint address. The image is the Image Factory's, with the qemu-guest-agent extension.

#define version
version: ${KUBERNETES_VERSION:=v1.34.3}

#define source
image:
  url: "${IMAGE_URL:=https://factory.talos.dev/image/ce4c980550dd2ab1b17bbf2b08801c7eb59418eafe8f279833297925d67c7515/v1.11.5/nocloud-amd64.qcow2}"
  checksum: ${IMAGE_CHECKSUM?}
  storage: ${PROXMOX_FILE_STORAGE?}

#define machine-options
installGuestAgent: false

#define control-plane-kind
kind: TalosControlPlane

#define control-plane
---
apiVersion: controlplane.cluster.x-k8s.io/v1alpha3
kind: TalosControlPlane
metadata:
  name: "${CLUSTER_NAME}-control-plane"
spec:
  replicas: ${CONTROL_PLANE_MACHINE_COUNT:=1}
  #insert version
  infrastructureTemplate:
    apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1
    kind: PveMachineTemplate
    name: "${CLUSTER_NAME}-control-plane"
    namespace: "${NAMESPACE}"
  controlPlaneConfig:
    controlplane:
      generateType: controlplane
      #insert talos-config
        - |
          machine:
            network:
              interfaces:
                - deviceSelector:
                    physical: true
                  dhcp: true
                  vip:
                    ip: "${CONTROL_PLANE_ENDPOINT_IP}"

#define talos-config
talosVersion: ${TALOS_VERSION:=v1.11}
strategicPatches:
  - |
    machine:
      install:
        disk: /dev/sda

#define worker-config-kind
kind: TalosConfigTemplate

#define worker-config-template
---
apiVersion: bootstrap.cluster.x-k8s.io/v1alpha3
kind: TalosConfigTemplate
metadata:
  name: "${CLUSTER_NAME}-workers"
spec:
  template:
    spec:
      generateType: worker
      #insert talos-config
