---
_node_agent_home: /opt/node-agent
_node_agent_etc: /etc/node-agent
_node_agent_command: /usr/local/bin/node-agent
_node_agent_workdir: "{{ lookup('ansible.builtin.env', 'PWD') }}"
_node_agent_is_redhat: "{{ ansible_facts['os_family'] == 'RedHat' }}"

# `folder` holds the file that the agent writes for Nova.
_node_agent_presets:
  packages:
    nova_conf: /etc/nova/nova.conf
    unit: "{{ 'openstack-nova-compute' if _node_agent_is_redhat else 'nova-compute' }}"
    folder: /etc/nova/nova.conf.d
    options:
      managed_file: /etc/nova/nova.conf.d/gpu.conf
  # An upgrade replaces /etc/nova, so the file is kept outside it, and linked in at each start.
  openstack-ansible:
    nova_conf: /etc/nova/nova.conf
    unit: nova-compute
    folder: /etc/nova-gpu
    options:
      managed_file: /etc/nova/nova.conf.d/gpu.conf
  # Each deployment rewrites Nova's own folder, so this one is mounted into the container.
  kolla-ansible:
    nova_conf: /etc/kolla/nova-compute/nova.conf
    unit: kolla-nova_compute-container
    folder: /etc/nova-gpu
    options:
      managed_file: /etc/nova-gpu/gpu.conf
      config_files: [/etc/nova-gpu, /etc/kolla/nova-compute/nova.conf]
_node_agent_preset: "{{ _node_agent_presets[node_agent_deployer] }}"

_node_agent_own_options:
  kubernetes:
    enabled: false
  layout:
    file: "{{ _node_agent_etc }}/layout.yaml"
  cleaning:
    enabled: "{{ node_agent_cleaning | bool }}"
  nova:
    version: "{{ node_agent_nova_version }}"
    zone: "{{ node_agent_zone }}"
    restart_command: systemctl restart {{ _node_agent_preset.unit }}
  placement: "{{ node_agent_placement }}"
_node_agent_sections: >-
  {{ _node_agent_own_options
     | combine({'nova': _node_agent_preset.options}, node_agent_options, recursive=true) }}

_node_agent_layout_text: "{{ {'version': 1, 'layouts': {'main': node_agent_layout}} | to_nice_yaml }}"

# In check mode nothing has been installed, so a host without the agent cannot be asked.
_node_agent_can_run: "{{ not ansible_check_mode or node_agent_installed.stat.exists }}"
