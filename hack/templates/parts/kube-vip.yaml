# The control plane announces its own endpoint address by ARP.

#define kube-vip-pod
apiVersion: v1
kind: Pod
metadata:
  name: kube-vip
  namespace: kube-system
spec:
  hostNetwork: true
  hostAliases:
    - {ip: 127.0.0.1, hostnames: [kubernetes]}
  containers:
    - name: kube-vip
      image: ${KUBE_VIP_IMAGE:=ghcr.io/kube-vip/kube-vip:v1.0.1}
      args: [manager, "--prometheusHTTPServer=127.0.0.1:2112"]
      env:
        - {name: address, value: "${CONTROL_PLANE_ENDPOINT_IP}"}
        - {name: port, value: "6443"}
        - {name: cp_enable, value: "true"}
        - {name: cp_namespace, value: kube-system}
        - {name: vip_arp, value: "true"}
        - {name: vip_leaderelection, value: "true"}
        - {name: vip_leaseduration, value: "15"}
        - {name: vip_renewdeadline, value: "10"}
        - {name: vip_retryperiod, value: "2"}
        - name: vip_interface
          value: ${VIP_NETWORK_INTERFACE:=""}
      securityContext:
        capabilities:
          add: [NET_ADMIN, NET_RAW]
      volumeMounts:
        - {name: kubeconfig, mountPath: /etc/kubernetes/admin.conf, readOnly: true}
  volumes:
    - name: kubeconfig
      hostPath:
        type: File
        #insert kube-vip-kubeconfig
