---
- name: Run `layout apply`
  vars:
    node_agent_result: "{{ node_agent_applied.stdout | default('{}', true) | from_json }}"
    node_agent_reasons: "{{ node_agent_result.errors | default([]) | map(attribute='reason') | unique | list }}"
  ansible.builtin.command:
    argv: ["{{ _node_agent_command }}", layout, apply, --format=json]
  register: node_agent_applied
  changed_when: node_agent_result.changes | default([]) | length > 0
  failed_when:
    - node_agent_applied.rc != 0
    - not (node_agent_allow_waiting | bool and node_agent_reasons == ['LayoutWaiting'])
  when: not ansible_check_mode
