---
- name: Check the variables and the host
  ansible.builtin.import_tasks: check.yml

- name: Install the package
  ansible.builtin.import_tasks: package.yml

- name: Give the agent its file of Nova's
  ansible.builtin.import_tasks: nova.yml

- name: Write the options
  ansible.builtin.import_tasks: options.yml

- name: Write the layout
  ansible.builtin.import_tasks: layout_file.yml

- name: Enable the units
  ansible.builtin.import_tasks: units.yml

- name: Apply the layout
  ansible.builtin.import_tasks: apply.yml
