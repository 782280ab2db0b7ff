# A cluster in private subnets, with workers on spot capacity where there is any.
apiVersion: cluster.drover.dev/v1alpha1
kind: Cluster
metadata:
  name: shop
spec:
  deletionProtection: true
  provider:
    aws:
      region: eu-west-1
      subnets: [subnet-0a1, subnet-0b1, subnet-0c1]
      loadBalancerSubnets: [subnet-0a2, subnet-0b2, subnet-0c2]
  credentials:
    secretRef: {name: aws-keys}
  apiServer:
    allowedCIDRs: [203.0.113.0/24]
---
apiVersion: cluster.drover.dev/v1alpha1
kind: MachineDeployment
metadata:
  name: shop-control-plane
spec:
  clusterName: shop
  replicas: 3
  template:
    spec:
      role: ControlPlane
      version: v1.36.4
---
apiVersion: cluster.drover.dev/v1alpha1
kind: MachineDeployment
metadata:
  name: shop-workers
spec:
  clusterName: shop
  replicas: 6
  failureDomains: [eu-west-1a, eu-west-1b, eu-west-1c]
  rollout: {maxSurge: 25%, canary: 5m, onFailure: Rollback}
  template:
    spec:
      version: v1.36.4
      vm:
        types: [m7i.large, m6i.large]
        image: {name: "debian-12-amd64-*", owner: "136693071363"}
        capacity: PreferSpot
        tags: {team: web}
        aws: {instanceProfile: shop-nodes}
