---
# Three variables have no default:
#
# node_agent_deployer       packages, openstack-ansible or kolla-ansible
# node_agent_nova_version   the cloud's release in quotes, such as "2025.1"
# node_agent_layout         the entries of the host's layout, as a list
#
# The playbooks also take these, with -e:
#
# node_agent_hosts          the inventory's group; gpu_hosts by default
# node_agent_batches        the sizes of the batches; [1, "10%"] by default

# What `./run package --tar` has built. This path and the next two are on the control node.
node_agent_package: dist/node-agent.tar.gz

# Where each host's status is saved.
node_agent_folder: gpu-status

# The output of `node-agent reslice --format json`, for the playbook reslice.
node_agent_plan: plan.json

# The host's availability zone. Guests are planned to move only within a zone.
node_agent_zone: "{{ nova_compute_availability_zone | default('') }}"

# Whether to reset and check each whole card between two tenants.
node_agent_cleaning: true

# The options of [placement], with credentials. By default they are copied from the host's nova.conf.
node_agent_placement: {}

# More options by section, such as {health: {fencing: report}}. They win over the role's own.
node_agent_options: {}

# Whether to create the flavors that are missing. That needs the `openstack` client with
# osc-placement on the control node, and an admin's credentials in its environment.
node_agent_flavors: true

# More arguments for `node-agent generate flavors`, such as [--vcpus=8, --ram=32768].
node_agent_flavor_arguments: []

# A card that must wait for its guests is fenced until they have left. By default that ends the
# roll-out, so that one layout cannot take the whole fleet's busy cards out of scheduling.
node_agent_allow_waiting: false
