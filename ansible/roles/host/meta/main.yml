---
galaxy_info:
  author: The hypervisor-node-agent project
  description: Takes a GPU hypervisor from nothing to a flavor that boots.
  license: Apache-2.0
  min_ansible_version: "2.16"
dependencies: []
