---
- name: Check the variables
  ansible.builtin.assert:
    that:
      - node_agent_deployer | default('') in ['packages', 'openstack-ansible', 'kolla-ansible']
      - node_agent_nova_version | default('') | string is match('20[0-9][0-9][.][12]$')
      - node_agent_layout is defined
      - node_agent_layout is sequence and node_agent_layout is not string and node_agent_layout is not mapping
    fail_msg: >-
      Set node_agent_deployer to packages, openstack-ansible or kolla-ansible,
      node_agent_nova_version to a release such as "2025.1", and node_agent_layout to a list.
    quiet: true

- name: Look for the agent
  ansible.builtin.stat:
    path: "{{ _node_agent_command }}"
    follow: true
    get_checksum: false
    get_mime: false
    get_attributes: false
  register: node_agent_installed
