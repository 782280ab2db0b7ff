# A cluster in a shared VPC, reached only from inside it, with GPU workers.
apiVersion: cluster.drover.dev/v1alpha1
kind: Cluster
metadata:
  name: lab
spec:
  deletionProtection: true
  provider:
    gce: {project: my-project, region: europe-west1, networkProject: my-host-project, subnetwork: clusters}
  credentials:
    impersonate: {serviceAccount: drover@my-project.iam.gserviceaccount.com}
  apiServer:
    access: Internal
---
apiVersion: cluster.drover.dev/v1alpha1
kind: MachineDeployment
metadata:
  name: lab-control-plane
spec:
  clusterName: lab
  replicas: 3
  template:
    spec:
      role: ControlPlane
      version: v1.36.4
---
apiVersion: cluster.drover.dev/v1alpha1
kind: MachineDeployment
metadata:
  name: lab-gpus
spec:
  clusterName: lab
  replicas: 2
  template:
    spec:
      version: v1.36.4
      vm:
        types: [n1-standard-8]
        diskGiB: 100
        gce:
          gpus: {type: nvidia-tesla-t4, count: 1}
      node:
        taints: [{key: nvidia.com/gpu, effect: NoSchedule}]
