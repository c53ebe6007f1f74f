---
- name: Create the folder of that file
  ansible.builtin.file:
    path: "{{ _node_agent_preset.folder }}"
    state: directory
    mode: a+rx

- name: Check that nova-compute's container has that folder
  when: node_agent_deployer == 'kolla-ansible'
  block:
    - name: Look for the mount
      ansible.builtin.shell: grep -qs '/nova-gpu /etc/nova/nova.conf.d ' /proc/[0-9]*/mountinfo
      register: node_agent_mount
      changed_when: false
      failed_when: false
      check_mode: false

    - name: Refuse a container without the mount
      ansible.builtin.assert:
        that: node_agent_mount.rc == 0
        fail_msg: >-
          nova_compute cannot read the agent's file. Add /etc/nova-gpu:/etc/nova/nova.conf.d:ro to
          nova_compute_extra_volumes in globals.yml, and run `kolla-ansible reconfigure -t nova`.
        quiet: true

- name: Link that file into Nova's folder
  when: node_agent_deployer == 'openstack-ansible'
  block:
    - name: Create the folders
      ansible.builtin.file:
        path: "{{ item }}"
        state: directory
        mode: a+rx
      loop:
        - /etc/nova/nova.conf.d
        - /etc/systemd/system/nova-compute.service.d

    - name: Create the file, since Nova does not start with a link that leads nowhere
      ansible.builtin.copy:
        content: ""
        dest: "{{ _node_agent_preset.folder }}/gpu.conf"
        mode: "0644"
        force: false
      register: node_agent_nova_file

    - name: Link it now
      ansible.builtin.file:
        state: link
        src: "{{ _node_agent_preset.folder }}/gpu.conf"
        dest: "{{ _node_agent_preset.options.managed_file }}"
        follow: false
      when: not (ansible_check_mode and node_agent_nova_file is changed)

    - name: Link it at each start of nova-compute
      ansible.builtin.copy:
        dest: /etc/systemd/system/nova-compute.service.d/node-agent.conf
        content: |
          [Service]
          ExecStartPre=+mkdir -p -m 755 /etc/nova/nova.conf.d
          ExecStartPre=+ln -sf {{ _node_agent_preset.folder }}/gpu.conf {{ _node_agent_preset.options.managed_file }}
        mode: "0644"
      notify: Reload systemd
