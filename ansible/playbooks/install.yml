---
- name: Set the GPU hosts up
  hosts: "{{ node_agent_hosts | default('gpu_hosts') }}"
  serial: "{{ node_agent_batches | default([1, '10%']) }}"
  any_errors_fatal: true
  become: true
  gather_subset: ["!all", "!min", distribution]
  tasks:
    - name: Run the role
      ansible.builtin.import_role:
        name: c5c3.node_agent.host

- name: Save each host's status
  ansible.builtin.import_playbook: collect.yml
