---
- name: Reload systemd
  ansible.builtin.systemd_service:
    daemon_reload: true

- name: Restart the agent
  ansible.builtin.systemd_service:
    name: node-agent
    state: restarted
  when: not ansible_check_mode
