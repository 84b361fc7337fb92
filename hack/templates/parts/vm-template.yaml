# A Proxmox template that someone has made.

#define source
# Exactly one of the three.
template:
  vmid: ${TEMPLATE_VMID:=null}
  name: ${TEMPLATE_NAME:=null}
  tags: ${TEMPLATE_TAGS:=null}
