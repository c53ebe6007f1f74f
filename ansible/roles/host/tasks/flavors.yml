---
- name: Generate the host's flavors
  ansible.builtin.command:
    argv: "{{ [_node_agent_command, 'generate', 'flavors', '--format=json'] + node_agent_flavor_arguments }}"
  register: node_agent_generated
  changed_when: false
  check_mode: false
  when: _node_agent_can_run and node_agent_layout | length > 0

- name: Compare them with Nova's
  delegate_to: localhost
  become: false
  run_once: true
  block:
    - name: List Nova's flavors
      ansible.builtin.command:
        argv: [openstack, flavor, list, --all, --format=value, --column=Name]
      register: node_agent_present
      changed_when: false
      check_mode: false

    # Hosts that are alike have the same script, which then runs once.
    - name: Run each script that has a new flavor
      ansible.builtin.command:
        argv: [sh, -ec, "{{ item.text }}"]
        expand_argument_vars: false
      loop: >-
        {{ ansible_play_batch | map('extract', hostvars) | selectattr('node_agent_generated.stdout', 'defined')
           | map(attribute='node_agent_generated.stdout') | unique | map('from_json') | list }}
      loop_control:
        label: "{{ item.flavors | map(attribute='name') | join(', ') }}"
      changed_when: true
      when: item.flavors | map(attribute='name') | difference(node_agent_present.stdout_lines) | length > 0
