# Two hosts with local disks only, a copy of the template on each, a GPU, a firewall, a backup job,
# and a token scoped to a pool.
version: 8
hosts:
  - {name: pve1, memory_mib: 32768, cpus: 8}
  - name: pve2
    bridges: [vmbr0, vmbr1]
    addresses: {vmbr0: {cidr: 192.0.2.12/24, gateway: 192.0.2.1}}
storages:
  - {name: local, kind: dir, content: [iso, import]}
  - {name: local-lvm, kind: lvmthin, content: [images], size_gib: 500}
pci_mappings:
  - {id: gpu, devices: {pve2: 1}}
pools:
  - {name: k8s, storages: [local, local-lvm]}
vms:
  - vmid: 9000
    host: pve1
    template: true
    pool: k8s
    config: &template
      name: k8s-template
      agent: 1
      cores: 2
      memory: 2048
      scsi0: local-lvm:10
      ide2: local-lvm:cloudinit
      net0: virtio,bridge=vmbr0
  - {vmid: 9001, host: pve2, template: true, pool: k8s, config: *template}
  - {vmid: 100, host: pve1, container: true, running: true, config: {name: dns}}
ha_groups:
  - {name: rack-a, hosts: {pve1: 2, pve2: 1}, restricted: true}
firewall:
  options: {enable: 1}
  groups:
    k8s: {rules: [{type: in, action: ACCEPT, proto: tcp, dport: 6443, enable: 1}]}
  vms:
    9001:
      options: {enable: 1, policy_in: DROP}
      ipsets: {ipfilter-net0: {entries: {192.0.2.50: {}}}}
backup_jobs:
  nightly: {all: 1, exclude: 100, storage: local, schedule: "02:30"}
tokens:
  - id: capi@pve!sim
    secret: made-up
    acl:
      /pool/k8s: ["*"]
      /nodes: [Sys.Audit]
      /sdn/zones/localnetwork: [SDN.Use]
users:
  - {id: root@pam, password: made-up, totp: "123456"}
timings: {clone: 20, start: 1.5, inventory: 10, silent_agent: 3}
