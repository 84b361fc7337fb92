# The lab's pod network: a bridge on each Node for its podCIDR, and a route to each other Node's.
# It serves Nodes on one link, with IPv4 only.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: lab-cni
  namespace: kube-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: lab-cni
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: lab-cni
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: lab-cni
subjects:
  - kind: ServiceAccount
    name: lab-cni
    namespace: kube-system
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: lab-cni
  namespace: kube-system
spec:
  selector:
    matchLabels:
      app: lab-cni
  template:
    metadata:
      labels:
        app: lab-cni
    spec:
      serviceAccountName: lab-cni
      hostNetwork: true
      priorityClassName: system-node-critical
      terminationGracePeriodSeconds: 0
      tolerations:
        - operator: Exists
      containers:
        - name: routes
          image: registry.lab.test/busybox:lab
          command:
            - sh
            - -c
            - |
              configure() {
                cat >/etc/cni/net.d/lab.new <<END
              {"cniVersion": "1.0.0", "name": "lab", "plugins": [{
                "type": "bridge", "bridge": "cni0", "isDefaultGateway": true, "ipMasq": true, "hairpinMode": true,
                "ipam": {"type": "host-local", "subnet": "$1", "dataDir": "/run/cni/lab"}}]}
              END
                mv /etc/cni/net.d/lab.new /etc/cni/net.d/10-lab.conflist
              }
              fields='{.metadata.name} {.spec.podCIDR} {.status.addresses[?(@.type=="InternalIP")].address}{"\n"}'
              # A call that comes before kube-proxy's rules is never answered.
              until timeout 3 kubectl get --raw /version >/dev/null; do sleep 0.2; done
              # A watch ends whenever its API server goes away, and hangs if that server loses power.
              while true; do
                timeout 30 kubectl get nodes --watch --output "jsonpath=$fields" | while read -r name range address _; do
                  [ -n "$address" ] || continue
                  if [ "$name" != "$NODE" ]; then
                    ip route replace "$range" via "$address"
                  elif [ ! -f /etc/cni/net.d/10-lab.conflist ]; then
                    configure "$range"
                  fi
                done
                sleep 2
              done
          env:
            - name: NODE
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
          securityContext:
            capabilities:
              add: [NET_ADMIN]
          volumeMounts:
            - {name: config, mountPath: /etc/cni/net.d}
            # The Node's own kubectl spares each guest a second copy.
            - {name: kubectl, mountPath: /usr/local/bin/kubectl, readOnly: true}
      volumes:
        - name: config
          hostPath: {path: /etc/cni/net.d, type: DirectoryOrCreate}
        - name: kubectl
          hostPath: {path: /usr/bin/kubectl, type: File}
