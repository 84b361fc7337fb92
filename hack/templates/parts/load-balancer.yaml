# A small HAProxy VM holds the endpoint address.

#define cluster-options
nameservers: ${DNS_SERVERS}
loadBalancer:
  prefix: ${IP_PREFIX}
  gateway: "${GATEWAY}"
  machine:
    source:
      #insert source
    storage: ${PROXMOX_STORAGE?}
    interfaces:
      - bridge: ${BRIDGE:=vmbr0}
        vlan: ${VLAN?}
