image:
  # Build it from Containerfile, and push it to your own registry.
  repository: hypervisor-node-agent
  # By default, the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# With false, only the cluster's part is installed, for agents that run under systemd.
daemonSet: true

# patch: add the GPU fields to the CRD of CobaltCore's operator, with a Job at each install and upgrade.
# install: install the project's own CRDs. They stay when the release is removed.
# auto: patch where the operator's CRD exists, and else install.
crds: auto

# The options of node-agent.conf, by section. Put passwords into the Secret instead.
config: {}
#  nova: {version: "2025.1"}
#  cleaning: {enabled: true}

# The Secret with Placement's credentials, in files that end in .conf.
credentialsSecret: node-agent

# Any of privileged, layout, nova, fabric, kubelet and koordinator, as described in components/.
components: []

# The content of the layout file. It brings in the component layout.
layout: {}

# With any numbers in free, a CronJob runs `reslice --apply`.
reslice:
  # How many of each vGPU type, or of a model's whole cards, should be free.
  free: {}
  #  L40S-12Q: 240
  #  L40S: 4
  zones: []
  schedule: "*/15 * * * *"
  # The seconds for which a card is left alone after a change.
  rest: 3600

gates:
  enabled: true
  # A label selector. By default, the label node-agent.c5c3.io/gated=true.
  selector: {}

monitoring:
  # A PodMonitor and the alerts. With auto, only where the Prometheus operator's CRDs exist.
  enabled: auto
  # The labels by which your Prometheus picks them.
  labels: {}
  dashboard: true

# These are added to the pod's own.
nodeSelector: {}
tolerations: []
volumes: []
volumeMounts: []
resources: {}
