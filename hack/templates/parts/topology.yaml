# A cluster of the ClusterClass "pve".

#define file
apiVersion: cluster.x-k8s.io/v1beta2
kind: Cluster
metadata:
  name: "${CLUSTER_NAME}"
spec:
  #insert cluster-network
  topology:
    classRef:
      name: pve
    #insert version
    controlPlane:
      replicas: ${CONTROL_PLANE_MACHINE_COUNT:=1}
    workers:
      machineDeployments:
        - class: worker
          name: workers
          replicas: ${WORKER_MACHINE_COUNT:=0}
    variables:
      - name: sshKeys
        value: [${VM_SSH_KEYS}]
      - name: pveCluster
        value:
          #insert pve-cluster
      - name: controlPlaneMachine
        value:
          #insert machine
      - name: workerMachine
        value:
          #insert machine
