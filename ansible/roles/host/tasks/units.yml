---
- name: Create the folder of the drop-ins
  ansible.builtin.file:
    path: /etc/systemd/system/node-agent.service.d
    state: directory
    mode: "0755"

- name: Install the units and the drop-ins
  vars:
    node_agent_share: "{{ _node_agent_home }}/current/share/hypervisor-node-agent"
  block:
    # They are copies, since systemd reads them before /opt may be mounted.
    - name: Copy them from the package
      ansible.builtin.copy:
        remote_src: true
        src: "{{ item.src }}"
        dest: /etc/systemd/system/{{ item.folder | default('') }}{{ item.src | basename }}
        mode: "0644"
      loop:
        - src: "{{ _node_agent_home }}/current/lib/systemd/system/node-agent.service"
        - src: "{{ node_agent_share }}/node-agent-layout.service"
        - src: "{{ node_agent_share }}/drop-ins/layout.conf"
          folder: node-agent.service.d/
        - src: "{{ node_agent_share }}/drop-ins/nova.conf"
          folder: node-agent.service.d/
        - src: "{{ node_agent_share }}/drop-ins/cleaning.conf"
          folder: node-agent.service.d/
      when: _node_agent_can_run
      notify: [Reload systemd, Restart the agent]

    - name: Let the service write Nova's file
      ansible.builtin.copy:
        dest: /etc/systemd/system/node-agent.service.d/nova-folder.conf
        content: |
          [Service]
          ReadWritePaths={{ _node_agent_preset.folder }}
        mode: "0644"
      notify: [Reload systemd, Restart the agent]

- name: Put those changes into effect
  ansible.builtin.meta: flush_handlers

- name: Restore the layout at each boot
  ansible.builtin.systemd_service:
    name: node-agent-layout
    enabled: true
  when: _node_agent_can_run

- name: Run the service
  ansible.builtin.systemd_service:
    name: node-agent
    enabled: true
    state: started
  when: _node_agent_can_run
