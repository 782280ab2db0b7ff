apiVersion: cluster.drover.dev/v1alpha1
kind: MachineDeployment
metadata:
  name: web
spec:
  clusterName: demo
  replicas: 2
  failureDomains: [east, west]
  template:
    metadata:
      labels: {app: web}
    spec:
      version: v1.34.3
      updatePolicy: PreferInPlace
      node:
        labels: {tier: web}
        taints:
        - {key: dedicated, value: web, effect: NoSchedule}
      vm:
        types: [large, standard]
        diskGiB: 40
        image: {name: debian}
        tags: {team: web}
      bootstrap:
        kubeletArgs: {max-pods: "64"}
        preCommands: [echo before]
        postCommands: [echo after]
        files:
        - {path: /etc/motd, content: "hello\n"}
---
apiVersion: cluster.drover.dev/v1alpha1
kind: MachineDeployment
metadata:
  name: batch
  annotations:
    cluster.drover.dev/cluster-api-autoscaler-node-group-min-size: "1"
    cluster.drover.dev/cluster-api-autoscaler-node-group-max-size: "5"
spec:
  clusterName: demo
  rollout: {onFailure: Rollback}
  template:
    spec:
      version: v1.34.3
      vm:
        image: {id: bad}
---
apiVersion: cluster.drover.dev/v1alpha1
kind: MachineSet
metadata:
  name: lone
spec:
  clusterName: demo
  replicas: 1
  template:
    spec:
      version: v1.34.3
---
apiVersion: cluster.drover.dev/v1alpha1
kind: Machine
metadata:
  name: solo
spec:
  clusterName: demo
  version: v1.34.3
