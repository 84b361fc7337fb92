#!/bin/sh
# Lets the keys in /etc/capve/ssh-keys* log in as root or, on Flatcar, as core.
set -eu
key='(ssh|ecdsa|sk)-[a-z0-9@.-]+ +AAAA'
quote="[\"']"
# A line may be a list of keys, with commas and perhaps brackets and quotes. Only a comma before a key splits it.
keys=$(sed -E -e 's/^\s+|\s+$//g' -e '/^(#|$)/d' \
  -e "/^\[ *$quote?$key/s/^\[ *| *]$//g" \
  -e "/^$quote$key/s/^$quote|$quote$//g" \
  -e "/^$key/s/$quote? *, *$quote?($key)/\n\1/g" /etc/capve/ssh-keys*)
[ -n "$keys" ] || exit 0
if [ "$1" = core ]; then
  # Flatcar rebuilds authorized_keys from this tool's files. A bad key must not stop kubeadm.
  printf '%s\n' "$keys" | update-ssh-keys -u core -a capve || true
else
  umask 077
  mkdir -p /root/.ssh
  printf '\n%s\n' "$keys" >>/root/.ssh/authorized_keys
fi
