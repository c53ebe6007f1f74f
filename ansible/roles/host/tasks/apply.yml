---
- name: Say what applying the layout would do
  ansible.builtin.command:
    argv:
      - sh
      - -ec
      - >-
        export OS_LAYOUT__FILE="$(mktemp)"; trap 'rm "$OS_LAYOUT__FILE"' EXIT;
        cat >"$OS_LAYOUT__FILE"; "$0" layout apply --dry-run
      - "{{ _node_agent_command }}"
    expand_argument_vars: false
    stdin: "{{ _node_agent_layout_text }}"
  register: node_agent_predicted
  changed_when: node_agent_predicted.stdout is match('Dry run')
  failed_when: node_agent_predicted.rc > 1
  check_mode: false
  when: ansible_check_mode and _node_agent_can_run

- name: Show that
  ansible.builtin.debug:
    msg: "{{ node_agent_predicted.stdout_lines + node_agent_predicted.stderr_lines }}"
  when: node_agent_predicted.rc | default(0) > 0 or node_agent_predicted is changed

- name: Bring the cards to the layout, and Nova along
  ansible.builtin.import_tasks: reshape.yml

- name: Create the flavors that are missing
  ansible.builtin.import_tasks: flavors.yml
  when: node_agent_flavors | bool

- name: Check the host
  ansible.builtin.import_tasks: doctor.yml
  when: _node_agent_can_run
