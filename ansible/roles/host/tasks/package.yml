---
- name: Read the package's checksum
  ansible.builtin.stat:
    path: "{{ [_node_agent_workdir, node_agent_package] | path_join }}"
    follow: true
    checksum_algorithm: sha256
  register: node_agent_archive
  delegate_to: localhost
  become: false
  run_once: true

- name: Refuse a missing package
  ansible.builtin.assert:
    that: node_agent_archive.stat.exists
    fail_msg: There is no {{ node_agent_package }}. Run `./run package --tar`, or set node_agent_package.
    quiet: true

- name: Install libvirt's client library, which is otherwise only in the containers
  ansible.builtin.package:
    name: "{{ 'libvirt-libs' if _node_agent_is_redhat else 'libvirt0' }}"
  when: node_agent_deployer == 'kolla-ansible'

# Each package has a folder of its own, so a running agent keeps its files until it is restarted.
- name: Install the package beside any earlier one
  vars:
    node_agent_release: "{{ _node_agent_home }}/{{ node_agent_archive.stat.checksum[:12] }}"
  block:
    - name: Look for this package
      ansible.builtin.stat:
        path: "{{ node_agent_release }}"
        get_mime: false
        get_attributes: false
      register: node_agent_unpacked

    - name: Copy the package
      ansible.builtin.copy:
        src: "{{ node_agent_archive.stat.path }}"
        dest: "{{ _node_agent_home }}/"
        mode: "0644"
        directory_mode: "0755"
      when: not node_agent_unpacked.stat.exists

    # The folder gets its name last, so one that is half unpacked is never taken for the package.
    - name: Unpack the package
      ansible.builtin.command:
        argv:
          - sh
          - -ec
          - rm -rf "$2.new"; mkdir -m 755 "$2.new"; tar -C "$2.new" -xzf "$1"; sync -f "$2.new"; mv "$2.new" "$2"; rm "$1"
          - unpack
          - "{{ _node_agent_home }}/{{ node_agent_archive.stat.path | basename }}"
          - "{{ node_agent_release }}"
        expand_argument_vars: false
      changed_when: true
      when: not node_agent_unpacked.stat.exists

    - name: Make it the current one
      ansible.builtin.file:
        state: link
        src: "{{ item.target }}"
        dest: "{{ item.link }}"
        force: true
        follow: false
      loop:
        - link: "{{ _node_agent_home }}/current"
          target: "{{ node_agent_release }}"
        - link: "{{ _node_agent_command }}"
          target: "{{ _node_agent_home }}/current/bin/node-agent"
      notify: [Reload systemd, Restart the agent]
