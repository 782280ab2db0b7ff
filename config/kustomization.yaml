resources:
- namespace.yaml
- api/clusters.yaml
- api/machinedeployments.yaml
- api/machinesets.yaml
- api/machines.yaml
- api/admission.yaml
- manager
