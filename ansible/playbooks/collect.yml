---
- name: Save each host's status
  hosts: "{{ node_agent_hosts | default('gpu_hosts') }}"
  become: true
  gather_facts: false
  tasks:
    - name: Collect it
      ansible.builtin.import_role:
        name: c5c3.node_agent.host
        tasks_from: collect
