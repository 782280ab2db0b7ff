# What runs. `kubectl delete -k` of this directory uninstalls drover, and leaves every object and VM.
resources: [rbac.yaml, deployment.yaml, repairer.yaml]
