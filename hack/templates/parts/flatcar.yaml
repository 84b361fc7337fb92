# A kubeadm node whose guest runs Ignition, which has no templating: a script reads the seed instead.

#define kubeadm-options
format: ignition
ignition:
  containerLinuxConfig:
    additionalConfig: |
      systemd:
        units:
          - name: kubeadm.service
            enabled: true
            dropins:
              - name: 10-flatcar.conf
                contents: |
                  [Unit]
                  Wants=containerd.service network-online.target
                  After=containerd.service network-online.target
                  [Service]
                  Environment=PATH=/opt/bin:/usr/sbin:/usr/bin

#define node-registration
nodeRegistration:
  kubeletExtraArgs:
    - name: provider-id
      value: proxmox://SEED_INSTANCE_ID
    - name: node-labels
      value: topology.kubernetes.io/region=SEED_REGION,topology.kubernetes.io/zone=SEED_ZONE

#define users
- name: core
  sshAuthorizedKeys: [${VM_SSH_KEYS}]

#define files
- path: /opt/bin/apply-seed
  permissions: "0755"
  content: |
    #!/bin/sh
    set -eu
    seed=$(mktemp -d)
    mount -o ro LABEL=cidata "$seed"
    trap 'umount "$seed"' EXIT
    value() { sed -n "s/^$1: *//p" "$seed/meta-data" | tr -d "\"'"; }
    sed -i -e "s/SEED_INSTANCE_ID/$(value instance-id)/" -e "s/SEED_REGION/$(value region)/" \
      -e "s/SEED_ZONE/$(value zone)/" /etc/kubeadm.yml

#define commands
- /opt/bin/apply-seed
