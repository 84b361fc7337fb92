apiVersion: v1
kind: Namespace
metadata:
  name: capve-system
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
# For clusters that name no credentialsRef. Each variable may be unset.
# Taking off a suffix that no value has makes a variable optional to clusterctl without giving it a default, and
# that suffix makes `generate provider --raw` keep the quotes.
apiVersion: v1
kind: Secret
metadata:
  name: capve-credentials
  namespace: capve-system
stringData:
  url: "${PROXMOX_URL% #}"
  token: "${PROXMOX_TOKEN% #}"
  secret: "${PROXMOX_SECRET% #}"
  # A PEM's line ends are escaped, or clusterctl would take its dashes for the end of this document.
  root_ca: "${PROXMOX_CA//
/\n}"
  fingerprint: "${PROXMOX_FINGERPRINT% #}"
  insecure: "${PROXMOX_INSECURE% #}"
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: capve-manager
  namespace: capve-system
  labels:
    app.kubernetes.io/name: capve
spec:
  # clusterctl decodes this Deployment even where it substitutes nothing, and would refuse text for a number.
  # So the key is "replicas" only after substitution. Before, it is an unknown key, which clusterctl drops.
  replicas${CAPVE_REPLICAS##*}: ${CAPVE_REPLICAS:=1}
  selector:
    matchLabels:
      app.kubernetes.io/name: capve
  template:
    metadata:
      labels:
        app.kubernetes.io/name: capve
    spec:
      serviceAccountName: capve-manager
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      # A cluster that manages itself must be able to make its first worker.
      tolerations:
        - key: node-role.kubernetes.io/control-plane
          effect: NoSchedule
      containers:
        - name: manager
          image: CAPVE_IMAGE
          args:
            - run
            - --leader-elect
            - --leader-election-namespace=$(POD_NAMESPACE)
            - --health-addr=:9440
            - --metrics-addr=:8080
            - --default-credentials=$(POD_NAMESPACE)/capve-credentials
            - "--default-credentials-namespaces=${CAPVE_CREDENTIALS_NAMESPACES// /}"
          env:
            - name: POD_NAMESPACE
              valueFrom:
                fieldRef:
                  fieldPath: metadata.namespace
          ports:
            - name: health
              containerPort: 9440
            - name: metrics
              containerPort: 8080
          livenessProbe:
            httpGet:
              path: /healthz
              port: health
          readinessProbe:
            httpGet:
              path: /readyz
              port: health
          resources:
            requests:
              cpu: 10m
              memory: 64Mi
            limits:
              memory: 512Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
