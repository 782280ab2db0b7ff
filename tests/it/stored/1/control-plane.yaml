apiVersion: cluster.drover.dev/v1alpha1
kind: Cluster
metadata:
  name: real
spec:
  provider:
    local: {}
---
apiVersion: cluster.drover.dev/v1alpha1
kind: MachineDeployment
metadata:
  name: real-control-plane
spec:
  clusterName: real
  replicas: 1
  template:
    spec:
      role: ControlPlane
      version: v1.34.3
      bootstrap:
        kubeadm:
          apiServer:
            certSANs: [api.example.com]
            extraArgs: {event-ttl: 2h}
