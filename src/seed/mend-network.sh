#!/bin/sh
# Makes up for what cloud-init leaves undone of the seed's network-config. capve appends the calls for each interface.
# Each function acts only on files that cloud-init wrote, and does nothing in a guest that needs no help.
exec </dev/null >>/var/log/capve-network.log 2>&1
PATH=$PATH:/usr/sbin:/sbin:/lib/systemd

wait_until_configured() { systemd-networkd-wait-online --interface="$1" --timeout=30; }

# Usage: rename NAME MAC
# cloud-init will not rename a NIC to which the initrd gave an address, and systemd-networkd then has no file for it.
rename() {
  grep -qs "MACAddress=$2" "/run/systemd/network/10-netplan-$1.network" \
    "/etc/systemd/network/10-cloud-init-$1.network" || return 0
  # The first link with the address is the NIC. A later one is a bridge or a VLAN that borrows it.
  old=$(ip -o link show | sed -n "/link\/ether $2 /{s/^[0-9]*: \([^:@]*\).*/\1/p;q;}")
  if [ -z "$old" ] || ip link show dev "$1" >/dev/null 2>&1; then return 0; fi
  echo "Renaming $old to $1"
  ip link set dev "$old" down
  ip address flush dev "$old"
  ip link set dev "$old" name "$1" || { ip link set dev "$old" up; return 0; }
  ip link set dev "$1" up
  networkctl reload
  wait_until_configured "$1"
}

# Usage: identify_by_mac NAME
# cloud-init's own files for systemd-networkd lack `dhcp-identifier`, so clones with one machine-id would share a lease.
identify_by_mac() {
  file=/etc/systemd/network/10-cloud-init-$1.network
  if [ ! -f "$file" ] || [ -f "$file.d/capve.conf" ]; then return 0; fi
  echo "Identifying $1 to the DHCP server by its MAC address"
  mkdir -p "$file.d"
  printf '[DHCPv4]\nClientIdentifier=mac\n' >"$file.d/capve.conf"
  networkctl reload
  wait_until_configured "$1"
}

# Usage: add_route NAME DESTINATION [via GATEWAY] [metric METRIC] [table TABLE]
# cloud-init's routes for ifupdown name no device, which a route without a gateway needs.
add_route() {
  grep -qs "^iface $1 " /etc/network/interfaces.d/50-cloud-init* || return 0
  name=$1
  shift
  ip route add "$@" dev "$name"
}
