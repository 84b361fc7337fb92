# What every template shares: sizes, address ranges, deletion and health checks.

#define cluster-network
clusterNetwork:
  pods:
    cidrBlocks:
      - ${POD_CIDR:=10.244.0.0/16}
      #insert pod-ranges
  services:
    cidrBlocks:
      - ${SERVICE_CIDR:=10.96.0.0/12}
      #insert service-ranges

#define pve-cluster
controlPlaneEndpoint:
  host: "${CONTROL_PLANE_ENDPOINT_IP}"
  port: 6443
region: "${PROXMOX_REGION:=pve}"
hosts: ${ALLOWED_NODES?}
resourcePool: ${PROXMOX_POOL?}
seedStorage: ${PROXMOX_FILE_STORAGE?}
#insert cluster-options

#define machine
source:
  #insert source
storage: ${PROXMOX_STORAGE?}
cpu:
  cores: ${NUM_CORES:=2}
  sockets: ${NUM_SOCKETS:=1}
memory:
  size: ${MEMORY_MIB:=4096}Mi
rootDisk:
  size: ${BOOT_VOLUME_SIZE:=20}Gi
interfaces:
  - bridge: ${BRIDGE:=vmbr0}
    vlan: ${VLAN?}
    addressesFromPools:
      #insert pools
#insert machine-options

#define deletion
deletion:
  # The endpoint may be away for longer than the default's ten seconds, and the Node would then be left behind.
  nodeDeletionTimeoutSeconds: 300

#define checks
checks:
  # Longer than the provider's own deadlines, so that it is the one to say why a machine failed.
  nodeStartupTimeoutSeconds: 3600
  # Ready=False is left out: every Node is in that state until a CNI is installed.
  unhealthyNodeConditions:
    - type: Ready
      status: Unknown
      timeoutSeconds: 600
