---
- name: Find the hosts that the plan changes
  hosts: "{{ node_agent_hosts | default('gpu_hosts') }}"
  become: true
  gather_facts: false
  tasks:
    - name: Ask the host
      ansible.builtin.import_role:
        name: c5c3.node_agent.host
        tasks_from: order
      vars:
        node_agent_only_asks: true

    - name: Note the host
      ansible.builtin.group_by:
        key: node_agent_in_plan
      changed_when: false
      when: (node_agent_ordered.stdout | from_json).cards > 0

- name: Reshape their cards
  hosts: node_agent_in_plan
  serial: "{{ node_agent_batches | default([1, '10%']) }}"
  any_errors_fatal: true
  become: true
  gather_facts: false
  tasks:
    - name: Carry the orders out
      ansible.builtin.import_role:
        name: c5c3.node_agent.host
        tasks_from: reslice

- name: Save each host's status
  ansible.builtin.import_playbook: collect.yml
