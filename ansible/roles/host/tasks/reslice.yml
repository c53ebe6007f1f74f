---
- name: Record the orders
  ansible.builtin.import_tasks: order.yml

- name: Reshape the cards, and bring Nova along
  ansible.builtin.import_tasks: reshape.yml

- name: Check the host
  ansible.builtin.import_tasks: doctor.yml
