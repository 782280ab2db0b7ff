# Generated from api/ by `make generate`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: clusters.cluster.drover.dev
spec:
  group: cluster.drover.dev
  names:
    categories:
    - drover
    kind: Cluster
    plural: clusters
    shortNames:
    - cl
    singular: cluster
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Status
      type: string
    - jsonPath: .status.version
      name: Version
      type: string
    - jsonPath: .status.endpoint
      name: Endpoint
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .status.conditions[?(@.type=="Ready")].message
      name: Message
      priority: 1
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: A Kubernetes cluster whose machines drover manages.
        properties:
          spec:
            description: Where a Kubernetes cluster's machines run, and how it is reached.
            properties:
              existing:
                description: >-
                  Adds workers to a control plane that was made elsewhere, with kubeadm. It
                  cannot change.
                properties:
                  kubeconfigSecretRef:
                    description: >-
                      A Secret whose key `value` holds an administrator's kubeconfig, with its
                      certificates or token inline.
                    properties:
                      name:
                        description: The object's name.
                        maxLength: 253
                        minLength: 1
                        type: string
                    required:
                    - name
                    type: object
                required:
                - kubeconfigSecretRef
                type: object
                x-kubernetes-validations:
                - message: cannot change; create a new object
                  rule: self == oldSelf
              network:
                description: The address ranges inside the cluster. They cannot change.
                properties:
                  podCIDR:
                    description: "The IPv4 range of pods, /24 or larger. Default: 10.244.0.0/16."
                    maxLength: 18
                    type: string
                    x-kubernetes-validations:
                    - message: is not an IPv4 range from /8 to /24, such as 10.244.0.0/16
                      messageExpression: "'\"' + self + '\" is not an IPv4 range from /8 to /24, such as 10.244.0.0/16'"
                      rule: >-
                        isCIDR(self) && !self.contains(':') && cidr(self).prefixLength() >= 8 &&
                        cidr(self).prefixLength() <= 24
                  serviceCIDR:
                    description: "The IPv4 range of Services, from /12 to /28. Default: 10.96.0.0/12."
                    maxLength: 18
                    type: string
                    x-kubernetes-validations:
                    - message: is not an IPv4 range from /12 to /28, such as 10.96.0.0/12
                      messageExpression: "'\"' + self + '\" is not an IPv4 range from /12 to /28, such as 10.96.0.0/12'"
                      rule: >-
                        isCIDR(self) && !self.contains(':') && cidr(self).prefixLength() >= 12 &&
                        cidr(self).prefixLength() <= 28
                type: object
                x-kubernetes-validations:
                - message: >-
                    podCIDR and serviceCIDR overlap; choose separate ranges (the defaults are
                    10.244.0.0/16 and 10.96.0.0/12)
                  rule: "!isCIDR((has(self.podCIDR) ? self.podCIDR : '10.244.0.0/16')) || !isCIDR((has(self.serviceCIDR) ? self.serviceCIDR : '10.96.0.0/12')) || !(cidr((has(self.podCIDR) ? self.podCIDR : '10.244.0.0/16')).containsCIDR((has(self.serviceCIDR) ? self.serviceCIDR : '10.96.0.0/12')) || cidr((has(self.serviceCIDR) ? self.serviceCIDR : '10.96.0.0/12')).containsCIDR((has(self.podCIDR) ? self.podCIDR : '10.244.0.0/16')))"
              paused:
                description: Stops all action on this cluster and its Machines, deletion included.
                type: boolean
              provider:
                description: Where the VMs run. Set exactly one field. The choice cannot change.
                properties:
                  local:
                    description: Sandboxes on the manager's own Linux host, for development and tests.
                    type: object
                  sim:
                    description: A simulated cloud, for rehearsal and scale tests. It needs `existing`.
                    type: object
                type: object
                x-kubernetes-validations:
                - message: "set exactly one of: local, sim"
                  rule: "(has(self.local) ? 1 : 0) + (has(self.sim) ? 1 : 0) == 1"
                - message: cannot change; create a new object
                  rule: self == oldSelf
            required:
            - provider
            type: object
            x-kubernetes-validations:
            - message: provider sim runs no control plane; set existing.kubeconfigSecretRef
              rule: "!has(self.provider.sim) || has(self.existing)"
            - message: provider local has no route to another cluster; remove existing
              rule: "!has(self.provider.local) || !has(self.existing)"
            - message: existing cannot be added or removed; create a new Cluster
              rule: has(self.existing) == has(oldSelf.existing)
            - message: network.podCIDR cannot change; create a new Cluster
              rule: "(has(self.network) && has(self.network.podCIDR) ? self.network.podCIDR : '10.244.0.0/16') == (has(oldSelf.network) && has(oldSelf.network.podCIDR) ? oldSelf.network.podCIDR : '10.244.0.0/16')"
            - message: network.serviceCIDR cannot change; create a new Cluster
              rule: "(has(self.network) && has(self.network.serviceCIDR) ? self.network.serviceCIDR : '10.96.0.0/12') == (has(oldSelf.network) && has(oldSelf.network.serviceCIDR) ? oldSelf.network.serviceCIDR : '10.96.0.0/12')"
          status:
            description: What drover last saw of the cluster.
            properties:
              conditions:
                description: Ready means that the cluster's API server answers.
                items:
                  properties:
                    lastTransitionTime:
                      description: When `status` last changed.
                      format: date-time
                      type: string
                    message:
                      description: What blocks, and the next step.
                      type: string
                    observedGeneration:
                      description: The generation of the object that this describes.
                      format: int64
                      type: integer
                    reason:
                      description: The cause, in one word.
                      type: string
                    status:
                      description: Whether the condition holds.
                      enum:
                      - "True"
                      - "False"
                      - Unknown
                      type: string
                    type:
                      description: Ready, Reconciling (drover is working on it) or Stalled (a person must act).
                      type: string
                  required:
                  - lastTransitionTime
                  - reason
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              endpoint:
                description: The URL of the cluster's API server.
                type: string
              id:
                description: The id that the cluster's VMs are tagged with.
                type: string
              initialized:
                description: >-
                  Whether the cluster has ever answered. Once it has, `kubeadm init` never runs
                  for it again.
                type: boolean
              observedGeneration:
                description: The generation that this status describes.
                format: int64
                type: integer
              provisioned:
                description: Whether the provider has made the cluster's network and endpoint.
                type: boolean
              version:
                description: The version that the cluster's API server reports.
                maxLength: 64
                type: string
            type: object
        required:
        - spec
        type: object
        x-kubernetes-validations:
        - message: metadata.name is too long; use at most 63 characters
          rule: size(self.metadata.name) <= 63
    served: true
    storage: true
    subresources:
      status: {}
