# The chart has no copy of any manifest. Its templates read base/ and components/, as kustomize does.
apiVersion: v2
name: hypervisor-node-agent
description: GPU inventory, health and lifecycle for the hypervisors of an OpenStack cloud
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
