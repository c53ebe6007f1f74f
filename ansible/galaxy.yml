---
namespace: c5c3
name: node_agent
version: 0.1.0
readme: README.md
authors:
  - The hypervisor-node-agent project
description: Sets up the GPU hypervisors of an OpenStack cloud that has no Kubernetes.
license:
  - Apache-2.0
tags:
  - cloud
  - gpu
  - openstack
repository: ""
