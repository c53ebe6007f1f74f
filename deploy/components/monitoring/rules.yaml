# From `node-agent generate alerts`. `./run generate` renews it.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: node-agent
  namespace: node-agent
spec:
  groups:
  - name: node-agent
    rules:
    - alert: GPUUnhealthy
      expr: node_agent_gpu_fault{health="Unhealthy"}
      for: 1m
      labels:
        severity: critical
      annotations:
        summary: '{{ $labels.pci_address }} on {{ $labels.instance }} is Unhealthy:
          {{ $labels.reason }}'
        description: '{{ with printf "node_agent_gpu_location_info{instance=%q,pci_address=%q}"
          $labels.instance $labels.pci_address | query }}{{ with first . }}Slot: {{
          or (label "slot" .) "unknown" }}. Instances: {{ or (label "instances" .)
          "none" }}. {{ end }}{{ end }}`node-agent show {{ $labels.pci_address }}`
          has the next step.'
        runbook_url: docs/troubleshooting.md#gpuunhealthy
    - alert: GPUDegraded
      expr: node_agent_gpu_fault{health="Degraded"}
      for: 15m
      labels:
        severity: warning
      annotations:
        summary: '{{ $labels.pci_address }} on {{ $labels.instance }} is Degraded:
          {{ $labels.reason }}'
        description: 'It stays schedulable. {{ with printf "node_agent_gpu_location_info{instance=%q,pci_address=%q}"
          $labels.instance $labels.pci_address | query }}{{ with first . }}Slot: {{
          or (label "slot" .) "unknown" }}. Instances: {{ or (label "instances" .)
          "none" }}. {{ end }}{{ end }}`node-agent show {{ $labels.pci_address }}`
          has the next step.'
        runbook_url: docs/troubleshooting.md#gpudegraded
    - alert: GPUFenceIneffective
      expr: node_agent_gpu_fence_effective == 0
      for: 5m
      labels:
        severity: critical
      annotations:
        summary: '{{ $labels.pci_address }} on {{ $labels.instance }} is still schedulable,
          although it should not be'
        description: '{{ with printf "node_agent_gpu_location_info{instance=%q,pci_address=%q}"
          $labels.instance $labels.pci_address | query }}{{ with first . }}Slot: {{
          or (label "slot" .) "unknown" }}. Instances: {{ or (label "instances" .)
          "none" }}. {{ end }}{{ end }}`node-agent show {{ $labels.pci_address }}`
          has the next step.'
        runbook_url: docs/troubleshooting.md#gpufenceineffective
    - alert: GPUFencedForLong
      expr: node_agent_gpu_fenced == 1
      for: 1d
      labels:
        severity: info
      annotations:
        summary: '{{ $labels.pci_address }} on {{ $labels.instance }} has been fenced
          for a day'
        description: '{{ with printf "node_agent_gpu_location_info{instance=%q,pci_address=%q}"
          $labels.instance $labels.pci_address | query }}{{ with first . }}Slot: {{
          or (label "slot" .) "unknown" }}. Instances: {{ or (label "instances" .)
          "none" }}. {{ end }}{{ end }}`node-agent show {{ $labels.pci_address }}`
          has the next step.'
        runbook_url: docs/troubleshooting.md#gpufencedforlong
    - alert: GPUCleaningFailed
      expr: node_agent_gpu_cleaning{state="failed"}
      for: 1m
      labels:
        severity: warning
      annotations:
        summary: '{{ $labels.pci_address }} on {{ $labels.instance }} has failed its
          cleaning, and is not offered'
        description: '{{ with printf "node_agent_gpu_location_info{instance=%q,pci_address=%q}"
          $labels.instance $labels.pci_address | query }}{{ with first . }}Slot: {{
          or (label "slot" .) "unknown" }}. Instances: {{ or (label "instances" .)
          "none" }}. {{ end }}{{ end }}`node-agent history` has the checks, and `node-agent
          clean` tries again.'
        runbook_url: docs/troubleshooting.md#gpucleaningfailed
    - alert: GPUWaitsForCleaning
      expr: node_agent_gpu_cleaning{state="waiting"}
      for: 30m
      labels:
        severity: warning
      annotations:
        summary: '{{ $labels.pci_address }} on {{ $labels.instance }} has waited half
          an hour to be cleaned'
        description: It is not offered meanwhile. Run `node-agent doctor` on the host.
        runbook_url: docs/troubleshooting.md#gpuwaitsforcleaning
    - alert: GPUAuditFailed
      expr: node_agent_findings{severity="error",code!~"GPU_UNHEALTHY|GPU_OFF_BUS|CLEANING_FAILED"}
        > 0
      for: 15m
      labels:
        severity: warning
      annotations:
        summary: '{{ $labels.instance }} has the finding {{ $labels.code }}'
        description: Run `node-agent doctor` on the host.
        runbook_url: docs/troubleshooting.md#gpuauditfailed
    - alert: GPUPartitionFailed
      expr: node_agent_fabric_partitions{state="Failed"} > 0
      for: 10m
      labels:
        severity: warning
      annotations:
        summary: A partition of {{ $labels.size }} GPUs on {{ $labels.instance }}
          keeps failing
        description: '`node-agent fabric list` has the cause.'
        runbook_url: docs/troubleshooting.md#gpupartitionfailed
    - alert: NodeAgentSourceDown
      expr: node_agent_source_up == 0
      for: 10m
      labels:
        severity: warning
      annotations:
        summary: The agent on {{ $labels.instance }} cannot read {{ $labels.source
          }}
        description: What it knows from there is old. The agent's log has the cause.
        runbook_url: docs/troubleshooting.md#nodeagentsourcedown
    - alert: NodeAgentPublisherDown
      expr: node_agent_publisher_up == 0
      for: 10m
      labels:
        severity: warning
      annotations:
        summary: The agent on {{ $labels.instance }} cannot publish to {{ $labels.publisher
          }}
        description: Changes and fences do not arrive there. The agent's log has the
          cause.
        runbook_url: docs/troubleshooting.md#nodeagentpublisherdown
    - alert: NodeAgentStuck
      expr: increase(node_agent_scan_duration_seconds_count[600s]) == 0
      for: 5m
      labels:
        severity: critical
      annotations:
        summary: The agent on {{ $labels.instance }} has stopped looking at its host
        description: A failing GPU would go unnoticed. Read its log, and restart it.
        runbook_url: docs/troubleshooting.md#nodeagentstuck
    - alert: NodeAgentDown
      expr: up == 0 and on (job, instance) (max_over_time(node_agent_build_info[1d])
        or ALERTS{alertname="NodeAgentDown"})
      for: 10m
      labels:
        severity: warning
      annotations:
        summary: The agent on {{ $labels.instance }} does not answer
        description: Fences stay as they are, and no new one is made.
        runbook_url: docs/troubleshooting.md#nodeagentdown
    - alert: NodeAgentSilent
      expr: time() - kube_lease_renew_time > 600 and on (namespace, lease) kube_lease_owner{owner_kind="Hypervisor"}
      for: 5m
      labels:
        severity: warning
      annotations:
        summary: The agent on {{ $labels.lease }} has let its Lease expire
        description: Its Hypervisor's status is old, and no plan counts its GPUs as
          free.
        runbook_url: docs/troubleshooting.md#nodeagentsilent
  - name: node-agent-dcgm
    rules:
    - alert: GPUDoubleBitErrors
      expr: max by (instance, gpu, UUID) (DCGM_FI_DEV_ECC_DBE_VOL_TOTAL < 2147483632)
        > 0
      for: 0s
      labels:
        severity: critical
      annotations:
        summary: GPU {{ $labels.gpu }} ({{ $labels.UUID }}) on {{ $labels.instance
          }} has double-bit ECC errors
        description: Move its guests, and reset or replace the card.
        runbook_url: docs/troubleshooting.md#gpudoublebiterrors
    - alert: GPURowRemapFailed
      expr: max by (instance, gpu, UUID) (DCGM_FI_DEV_ROW_REMAP_FAILED < 2147483632)
        > 0 or max by (instance, gpu, UUID) (DCGM_FI_DEV_ROW_REMAP_FAILURE < 2147483632)
        > 0
      for: 0s
      labels:
        severity: critical
      annotations:
        summary: GPU {{ $labels.gpu }} ({{ $labels.UUID }}) on {{ $labels.instance
          }} could not remap a memory row
        description: Move its guests, and return the card.
        runbook_url: docs/troubleshooting.md#gpurowremapfailed
    - alert: GPUSingleBitErrors
      expr: max by (instance, gpu, UUID) (DCGM_FI_DEV_ECC_SBE_VOL_TOTAL < 2147483632)
        > 0
      for: 0s
      labels:
        severity: warning
      annotations:
        summary: GPU {{ $labels.gpu }} ({{ $labels.UUID }}) on {{ $labels.instance
          }} has single-bit ECC errors
        description: They were corrected. Many of them foretell a double-bit one.
        runbook_url: docs/troubleshooting.md#gpusinglebiterrors
    - alert: GPUTooHot
      expr: max by (instance, gpu, UUID) (DCGM_FI_DEV_GPU_TEMP_CELSIUS < 2147483632)
        > 85 or max by (instance, gpu, UUID) (DCGM_FI_DEV_GPU_TEMP < 2147483632) >
        85
      for: 5m
      labels:
        severity: warning
      annotations:
        summary: GPU {{ $labels.gpu }} ({{ $labels.UUID }}) on {{ $labels.instance
          }} is above 85 degrees Celsius
        description: Check the fans and the airflow.
        runbook_url: docs/troubleshooting.md#gputoohot
    - alert: GPUMemoryBusy
      expr: max by (instance, gpu, UUID) (DCGM_FI_DEV_MEM_COPY_UTIL < 2147483632)
        > 95 or max by (instance, gpu, UUID) (DCGM_FI_DEV_MEMORY_UTIL_RATIO < 2147483632)
        > 0.95
      for: 30m
      labels:
        severity: info
      annotations:
        summary: GPU {{ $labels.gpu }} ({{ $labels.UUID }}) on {{ $labels.instance
          }} has a memory utilisation above 95%
        description: This is load, and no fault.
        runbook_url: docs/troubleshooting.md#gpumemorybusy
    - alert: VGPUUnlicensed
      expr: min by (instance, gpu, UUID) (DCGM_FI_DEV_VGPU_LICENSE_STATUS{modelName=~".*-[0-9]+(A|B|B4|C|CME|Q)"})
        == 0
      for: 15m
      labels:
        severity: warning
      annotations:
        summary: GPU {{ $labels.gpu }} ({{ $labels.UUID }}) on {{ $labels.instance
          }} is a vGPU without a licence
        description: Its driver will throttle it. Check the licence server.
        runbook_url: docs/troubleshooting.md#vgpuunlicensed
