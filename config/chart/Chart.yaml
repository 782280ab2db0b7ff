apiVersion: v2
name: drover
description: Manages the machines of Kubernetes clusters
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.31.0-0"
