---
- name: Read Nova's credentials for Placement
  ansible.builtin.slurp:
    src: "{{ _node_agent_preset.nova_conf }}"
  register: node_agent_nova_conf
  failed_when: false
  no_log: true
  when: not node_agent_placement

- name: Write the options with those credentials
  vars:
    node_agent_copied_login: >-
      {{ node_agent_nova_conf.content | default('') | b64decode
         | regex_findall('(?ms)^\[placement\]\s*$(.*?)(?=^\[|\Z)') | join }}
  block:
    - name: Refuse a host without credentials
      ansible.builtin.assert:
        that: node_agent_placement | length > 0 or node_agent_copied_login is search('(?m)^auth_type')
        fail_msg: >-
          {{ _node_agent_preset.nova_conf }} is missing, or has no auth_type in [placement].
          Check node_agent_deployer, or set node_agent_placement.
        quiet: true

    - name: Create the agent's folder
      ansible.builtin.file:
        path: "{{ _node_agent_etc }}"
        state: directory
        mode: "0755"

    - name: Write node-agent.conf
      ansible.builtin.template:
        src: node-agent.conf.j2
        dest: "{{ _node_agent_etc }}/node-agent.conf"
        mode: "0600"
      diff: false # It holds a password.
      notify: Restart the agent
