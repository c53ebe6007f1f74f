---
- name: Give the host its part of the plan
  ansible.builtin.command:
    argv: "{{ [_node_agent_command, 'layout', 'order', '/dev/stdin', '--format=json'] + node_agent_dry_run }}"
    stdin: "{{ lookup('ansible.builtin.file', [_node_agent_workdir, node_agent_plan] | path_join) | from_json | to_json }}"
  vars:
    node_agent_dry_run: "{{ ['--dry-run'] if ansible_check_mode or node_agent_only_asks | default(false) else [] }}"
  register: node_agent_ordered
  changed_when:
    - node_agent_ordered.rc == 0
    - (node_agent_ordered.stdout | from_json).changes | length > 0
    - not node_agent_only_asks | default(false)
  check_mode: false
