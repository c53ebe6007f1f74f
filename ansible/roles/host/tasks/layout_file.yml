---
- name: Write layout.yaml
  ansible.builtin.copy:
    content: "{{ _node_agent_layout_text }}"
    dest: "{{ _node_agent_etc }}/layout.yaml"
    mode: "0644"
