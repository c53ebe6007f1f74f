---
- name: Check the variables and the host
  ansible.builtin.import_tasks: check.yml

- name: Refuse a host without the agent
  ansible.builtin.assert:
    that: node_agent_installed.stat.exists
    fail_msg: This host has no agent. Run the playbook c5c3.node_agent.install.
    quiet: true

- name: Write the layout
  ansible.builtin.import_tasks: layout_file.yml

- name: Apply the layout
  ansible.builtin.import_tasks: apply.yml
