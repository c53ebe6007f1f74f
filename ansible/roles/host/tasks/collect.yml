---
- name: Create the folder
  ansible.builtin.file:
    path: "{{ [_node_agent_workdir, node_agent_folder] | path_join }}"
    state: directory
    mode: u+rwx
  delegate_to: localhost
  become: false
  run_once: true

- name: Run `status`
  ansible.builtin.command:
    argv: ["{{ _node_agent_command }}", status]
  register: node_agent_status
  changed_when: false
  when: not ansible_check_mode

# A host that fails keeps its earlier file, and so counts as silent once that is old.
- name: Save it
  ansible.builtin.copy:
    content: "{{ node_agent_status.stdout }}\n"
    dest: "{{ [_node_agent_workdir, node_agent_folder, inventory_hostname + '.json'] | path_join }}"
    mode: "0640"
  delegate_to: localhost
  become: false
  changed_when: false # Its time always differs, and no host has changed.
  diff: false
  when: not ansible_check_mode
