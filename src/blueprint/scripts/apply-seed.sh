#!/bin/sh
set -eu
seed=$(mktemp -d)
mount -o ro LABEL=cidata "$seed"
trap 'umount "$seed"' EXIT
value() { sed -n "s/^$1: *//p" "$seed/meta-data" | tr -d "\"'"; }
sed -i -e "s/SEED_INSTANCE_ID/$(value instance-id)/" -e "s/SEED_REGION/$(value region)/" \
  -e "s/SEED_ZONE/$(value zone)/" /etc/kubeadm.yml
