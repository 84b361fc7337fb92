# A kubeadm node whose guest runs cloud-init, which fills in {{ ds.meta_data }} from the seed.

#define node-registration
nodeRegistration:
  name: "{{ ds.meta_data.local_hostname }}"
  kubeletExtraArgs:
    - name: provider-id
      value: "proxmox://{{ ds.meta_data.instance_id }}"
    # The Proxmox CSI plugin finds a Node's host by these.
    - name: node-labels
      value: "topology.kubernetes.io/region={{ds.meta_data.region}},topology.kubernetes.io/zone={{ds.meta_data.zone}}"

#define users
- name: root
  sshAuthorizedKeys: [${VM_SSH_KEYS}]
