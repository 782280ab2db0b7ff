# A cluster of real nodes on this host: drover create cluster -f local.yaml
apiVersion: cluster.drover.dev/v1alpha1
kind: Cluster
metadata:
  name: demo
spec:
  provider:
    local: {}
---
apiVersion: cluster.drover.dev/v1alpha1
kind: MachineDeployment
metadata:
  name: demo-control-plane
spec:
  clusterName: demo
  replicas: 1
  template:
    spec:
      role: ControlPlane
      version: v1.34.3
---
apiVersion: cluster.drover.dev/v1alpha1
kind: MachineDeployment
metadata:
  name: demo-workers
spec:
  clusterName: demo
  replicas: 2
  failureDomains: [east, west]
  template:
    spec:
      version: v1.34.3
      node:
        labels:
          tier: web
          team: web
      bootstrap:
        kubeletArgs:
          max-pods: "64"
        files:
        - path: /etc/motd
          content: |
            This node is managed by drover.
            ---
            Changes made here are lost when it is replaced.
