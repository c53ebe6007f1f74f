---
- name: Roll the layout out
  hosts: "{{ node_agent_hosts | default('gpu_hosts') }}"
  serial: "{{ node_agent_batches | default([1, '10%']) }}"
  any_errors_fatal: true
  become: true
  gather_facts: false
  tasks:
    - name: Write and apply the layout
      ansible.builtin.import_role:
        name: c5c3.node_agent.host
        tasks_from: layout

- name: Save each host's status
  ansible.builtin.import_playbook: collect.yml
