# From `node-agent generate crd`. `./run generate` renews it.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: hypervisors.hypervisor.c5c3.io
spec:
  group: hypervisor.c5c3.io
  scope: Cluster
  names:
    kind: Hypervisor
    singular: hypervisor
    plural: hypervisors
    shortNames:
    - hv
  versions:
  - name: v1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: GPUs
      type: integer
      jsonPath: .status.gpu.count
    - name: Free
      type: integer
      jsonPath: .status.gpu.counts.free
    - name: Used
      type: integer
      jsonPath: .status.gpu.counts.used
    - name: Fenced
      type: integer
      jsonPath: .status.gpu.counts.fenced
    - name: Models
      type: string
      jsonPath: .status.gpu.models
    - name: Health
      type: string
      jsonPath: .status.conditions[?(@.type=="GPUHealthy")].reason
    - name: Discovered
      type: string
      jsonPath: .status.conditions[?(@.type=="GPUDiscovered")].status
    - name: Placement
      type: string
      jsonPath: .status.conditions[?(@.type=="GPUPlacementSynced")].reason
    - name: Audit
      type: string
      jsonPath: .status.conditions[?(@.type=="GPUAuditPassed")].reason
    - name: Ready
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].status
    - name: Backend
      type: string
      jsonPath: .status.gpu.libvirt.backend
      priority: 1
    - name: Kernel
      type: string
      jsonPath: .status.gpu.kernel
      priority: 1
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        type: object
        properties:
          spec:
            type: object
            properties:
              customTraits:
                type: array
                description: Custom traits of the root provider, sorted.
                items:
                  type: string
                x-kubernetes-list-type: atomic
              aggregates:
                type: array
                items:
                  type: string
              allowedProjects:
                type: array
                items:
                  type: string
              version:
                type: string
              maintenance:
                type: string
                enum:
                - ''
                - manual
                - auto
                - ha
                - termination
              reboot:
                type: boolean
              evacuateOnReboot:
                type: boolean
              lifecycleEnabled:
                type: boolean
              skipTests:
                type: boolean
              highAvailability:
                type: boolean
              createCertManagerCertificate:
                type: boolean
              installCertificate:
                type: boolean
            x-kubernetes-preserve-unknown-fields: true
          status:
            type: object
            properties:
              gpuDevices:
                type: array
                description: The host's physical GPUs, by address.
                items:
                  type: object
                  properties:
                    pciAddress:
                      type: string
                      description: The physical function's address.
                    vendor:
                      type: string
                    model:
                      type: string
                    vendorId:
                      type: string
                    productId:
                      type: string
                    driver:
                      type: string
                      description: Left out when unbound.
                    numaNode:
                      type: integer
                      description: Left out when unknown.
                    iommuGroup:
                      type: integer
                      description: Left out without an IOMMU.
                    health:
                      type: string
                      enum:
                      - Healthy
                      - Degraded
                      - Unhealthy
                      - Unknown
                    healthReason:
                      type: string
                      description: A stable code. Left out when Healthy.
                    healthMessage:
                      type: string
                      description: Left out when Healthy.
                    fenced:
                      type: boolean
                      description: Left out unless true. status.gpu.fences has the details.
                    mdevCapable:
                      type: boolean
                    mdevTypes:
                      type: array
                      items:
                        type: object
                        properties:
                          name:
                            type: string
                          description:
                            type: string
                          maxInstances:
                            type: integer
                            description: For the whole card. Left out if the driver does not say.
                          availableInstances:
                            type: integer
                            description: How many more the card can create.
                    vgpuTypes:
                      type: array
                      description: Types that NVIDIA's vendor VFIO framework can create now.
                      items:
                        type: object
                        properties:
                          name:
                            type: string
                          description:
                            type: string
                  required:
                  - pciAddress
                x-kubernetes-list-type: atomic
              gpu:
                type: object
                description: All else that the node agent knows. Absent means unknown.
                x-kubernetes-preserve-unknown-fields: true
                x-kubernetes-map-type: atomic
              domainCapabilities:
                type: object
                properties:
                  arch:
                    type: string
                  hypervisorType:
                    type: string
                  supportedDevices:
                    type: array
                    description: libvirt's devices, and vgpu and pci-passthrough.
                    items:
                      type: string
                  supportedCpuModes:
                    type: array
                    items:
                      type: string
                  supportedFeatures:
                    type: array
                    items:
                      type: string
              hypervisorId:
                type: string
                description: The UUID of the root provider.
              serviceId:
                type: string
              libVirtVersion:
                type: string
              capacity:
                type: object
                description: Quantities of cpu and memory, for planning a drain.
                x-kubernetes-preserve-unknown-fields: true
              effectiveCapacity:
                type: object
                description: Quantities of cpu and memory, for planning a drain.
                x-kubernetes-preserve-unknown-fields: true
              allocation:
                type: object
                description: Quantities of cpu and memory, for planning a drain.
                x-kubernetes-preserve-unknown-fields: true
              numInstances:
                type: integer
              instances:
                type: array
                items:
                  type: object
                  properties:
                    id:
                      type: string
                    name:
                      type: string
                    active:
                      type: boolean
              conditions:
                type: array
                items:
                  type: object
                  properties:
                    type:
                      type: string
                      maxLength: 316
                    status:
                      type: string
                      enum:
                      - 'True'
                      - 'False'
                      - Unknown
                    reason:
                      type: string
                      minLength: 1
                      maxLength: 1024
                    message:
                      type: string
                      maxLength: 32768
                    lastTransitionTime:
                      type: string
                      format: date-time
                    observedGeneration:
                      type: integer
                      format: int64
                      minimum: 0
                  required:
                  - type
                  - status
                  - reason
                  - message
                  - lastTransitionTime
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys:
                - type
            x-kubernetes-preserve-unknown-fields: true
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: evictions.hypervisor.c5c3.io
spec:
  group: hypervisor.c5c3.io
  scope: Cluster
  names:
    kind: Eviction
    singular: eviction
    plural: evictions
    shortNames:
    - evi
  versions:
  - name: v1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Hypervisor
      type: string
      jsonPath: .spec.hypervisor
    - name: Reason
      type: string
      jsonPath: .spec.reason
    - name: State
      type: string
      jsonPath: .status.conditions[?(@.type=="Evicting")].reason
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        type: object
        properties:
          spec:
            type: object
            properties:
              hypervisor:
                type: string
                description: The Hypervisor to drain.
                minLength: 1
                x-kubernetes-validations:
                - rule: self == oldSelf
                  message: hypervisor cannot change
              reason:
                type: string
                minLength: 1
            required:
            - hypervisor
            - reason
          status:
            type: object
            properties:
              hypervisorServiceId:
                type: string
              outstandingRamMb:
                type: integer
                format: int64
              outstandingInstances:
                type: array
                items:
                  type: string
              conditions:
                type: array
                items:
                  type: object
                  properties:
                    type:
                      type: string
                      maxLength: 316
                    status:
                      type: string
                      enum:
                      - 'True'
                      - 'False'
                      - Unknown
                    reason:
                      type: string
                      minLength: 1
                      maxLength: 1024
                    message:
                      type: string
                      maxLength: 32768
                    lastTransitionTime:
                      type: string
                      format: date-time
                    observedGeneration:
                      type: integer
                      format: int64
                      minimum: 0
                  required:
                  - type
                  - status
                  - reason
                  - message
                  - lastTransitionTime
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys:
                - type
    selectableFields:
    - jsonPath: .spec.hypervisor
