---
# A finding that only shows a change on its way ends within seconds.
- name: Run `doctor`
  ansible.builtin.command:
    argv: ["{{ _node_agent_command }}", doctor]
  register: node_agent_doctor
  changed_when: false
  until: node_agent_doctor.rc == 0
  retries: 3
  delay: 10
  when: not ansible_check_mode

- name: Show its warnings
  ansible.builtin.debug:
    msg: "{{ node_agent_doctor.stdout_lines }}"
  when: node_agent_doctor.stdout | default('') is search('(?m)^WARNING')
