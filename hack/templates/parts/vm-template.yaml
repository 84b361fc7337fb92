# A Proxmox template that someone has made.

#define version
version: ${KUBERNETES_VERSION:=v1.34.3}

#define source
# Exactly one of the three.
template:
  vmid: ${TEMPLATE_VMID?}
  name: ${TEMPLATE_NAME?}
  tags: ${TEMPLATE_TAGS?}
