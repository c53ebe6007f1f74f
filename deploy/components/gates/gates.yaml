# From `node-agent generate gates`. `./run generate` renews it.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: node-agent-gate-onboarding
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - apiGroups:
      - kvm.cloud.sap
      - hypervisor.c5c3.io
      apiVersions:
      - '*'
      operations:
      - UPDATE
      resources:
      - hypervisors/status
  matchConditions:
  - name: is-the-transition
    expression: ((object.?status.?conditions.orValue([]).exists(c, c.type == 'TraitsUpdated' && c.status
      == 'True') && !oldObject.?status.?conditions.orValue([]).exists(c, c.type == 'TraitsUpdated' &&
      c.status == 'True')) && object.?status.?conditions.orValue([]).exists(c, c.type == 'Onboarding'
      && c.status == 'True')) || (object.?status.?conditions.orValue([]).exists(c, c.type == 'Onboarding'
      && c.status == 'False' && c.reason == 'Succeeded') && !oldObject.?status.?conditions.orValue([]).exists(c,
      c.type == 'Onboarding' && c.status == 'False' && c.reason == 'Succeeded'))
  - name: not-let-through
    expression: '!object.metadata.?annotations[?''node-agent.c5c3.io/let-through''].hasValue()'
  variables:
  - name: found
    expression: object.?status.?conditions.orValue([]).filter(c, c.type == 'GPUOnboarded')
  - name: state
    expression: 'size(variables.found) == 0 ? ''The node agent has not set it.'' : ''It is '' + (variables.found[0].reason
      + '': '' + variables.found[0].message.split(''\n'')[0]).find(''^.{0,600}'')'
  validations:
  - expression: variables.found.exists(c, c.status == 'True')
    message: It waits for GPUOnboarded=True. See `kubectl describe hypervisor`.
    messageExpression: '''Hypervisor '' + object.metadata.name + '' waits for GPUOnboarded=True. '' +
      variables.state + '' See `kubectl describe hypervisor '' + object.metadata.name + ''`, or run `node-agent
      onboard` on the host. The annotation node-agent.c5c3.io/let-through on the Hypervisor opens this
      gate.'''
    reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: node-agent-gate-onboarding
spec:
  policyName: node-agent-gate-onboarding
  validationActions:
  - Deny
  matchResources:
    objectSelector:
      matchLabels:
        node-agent.c5c3.io/gated: 'true'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: node-agent-gate-eviction
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - apiGroups:
      - kvm.cloud.sap
      - hypervisor.c5c3.io
      apiVersions:
      - '*'
      operations:
      - UPDATE
      resources:
      - evictions/status
  matchConditions:
  - name: is-the-transition
    expression: (object.?status.?conditions.orValue([]).exists(c, c.type == 'PreflightChecksSucceeded'
      && c.status == 'True') && !oldObject.?status.?conditions.orValue([]).exists(c, c.type == 'PreflightChecksSucceeded'
      && c.status == 'True'))
  - name: not-let-through
    expression: '!object.metadata.?annotations[?''node-agent.c5c3.io/let-through''].hasValue()'
  variables:
  - name: found
    expression: object.?status.?conditions.orValue([]).filter(c, c.type == 'GPUEvictable')
  - name: state
    expression: 'size(variables.found) == 0 ? ''The node agent has not set it.'' : ''It is '' + (variables.found[0].reason
      + '': '' + variables.found[0].message.split(''\n'')[0]).find(''^.{0,600}'')'
  validations:
  - expression: variables.found.exists(c, c.status == 'True')
    message: It waits for GPUEvictable=True. See `kubectl describe eviction`.
    messageExpression: '''Eviction '' + object.metadata.name + '' waits for GPUEvictable=True. '' + variables.state
      + '' See `kubectl describe eviction '' + object.metadata.name + ''`, or run `node-agent preflight`
      on the host. The annotation node-agent.c5c3.io/let-through on the Eviction opens this gate.'''
    reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: node-agent-gate-eviction
spec:
  policyName: node-agent-gate-eviction
  validationActions:
  - Deny
  matchResources:
    objectSelector:
      matchLabels:
        node-agent.c5c3.io/gated: 'true'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: node-agent-gate-offboarding
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - apiGroups:
      - kvm.cloud.sap
      - hypervisor.c5c3.io
      apiVersions:
      - '*'
      operations:
      - UPDATE
      resources:
      - hypervisors/status
  matchConditions:
  - name: is-the-transition
    expression: (object.?status.?conditions.orValue([]).exists(c, c.type == 'AgentPodsEvicted' && c.status
      == 'True') && !oldObject.?status.?conditions.orValue([]).exists(c, c.type == 'AgentPodsEvicted'
      && c.status == 'True'))
  - name: not-let-through
    expression: '!object.metadata.?annotations[?''node-agent.c5c3.io/let-through''].hasValue()'
  variables:
  - name: found
    expression: object.?status.?conditions.orValue([]).filter(c, c.type == 'GPUDecommissioned')
  - name: state
    expression: 'size(variables.found) == 0 ? ''The node agent has not set it.'' : ''It is '' + (variables.found[0].reason
      + '': '' + variables.found[0].message.split(''\n'')[0]).find(''^.{0,600}'')'
  validations:
  - expression: variables.found.exists(c, c.status == 'True')
    message: It waits for GPUDecommissioned=True. See `kubectl describe hypervisor`.
    messageExpression: '''Hypervisor '' + object.metadata.name + '' waits for GPUDecommissioned=True.
      '' + variables.state + '' See `kubectl describe hypervisor '' + object.metadata.name + ''`, or run
      `node-agent decommission --dry-run` on the host. The annotation node-agent.c5c3.io/let-through on
      the Hypervisor opens this gate.'''
    reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: node-agent-gate-offboarding
spec:
  policyName: node-agent-gate-offboarding
  validationActions:
  - Deny
  matchResources:
    objectSelector:
      matchLabels:
        node-agent.c5c3.io/gated: 'true'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: node-agent-gate-eviction-kvm-cloud-sap
spec:
  failurePolicy: Ignore
  matchConstraints:
    resourceRules:
    - apiGroups:
      - kvm.cloud.sap
      apiVersions:
      - '*'
      operations:
      - UPDATE
      resources:
      - evictions/status
  matchConditions:
  - name: of-this-host
    expression: params.metadata.name == object.spec.hypervisor && !params.metadata.?annotations[?'node-agent.c5c3.io/let-through'].hasValue()
  - name: is-the-transition
    expression: (object.?status.?conditions.orValue([]).exists(c, c.type == 'PreflightChecksSucceeded'
      && c.status == 'True') && !oldObject.?status.?conditions.orValue([]).exists(c, c.type == 'PreflightChecksSucceeded'
      && c.status == 'True'))
  - name: not-let-through
    expression: '!object.metadata.?annotations[?''node-agent.c5c3.io/let-through''].hasValue()'
  variables:
  - name: found
    expression: object.?status.?conditions.orValue([]).filter(c, c.type == 'GPUEvictable')
  - name: state
    expression: 'size(variables.found) == 0 ? ''The node agent has not set it.'' : ''It is '' + (variables.found[0].reason
      + '': '' + variables.found[0].message.split(''\n'')[0]).find(''^.{0,600}'')'
  validations:
  - expression: variables.found.exists(c, c.status == 'True')
    message: It waits for GPUEvictable=True. See `kubectl describe eviction`.
    messageExpression: '''Eviction '' + object.metadata.name + '' waits for GPUEvictable=True. '' + variables.state
      + '' See `kubectl describe eviction '' + object.metadata.name + ''`, or run `node-agent preflight`
      on the host. The annotation node-agent.c5c3.io/let-through on the Eviction opens this gate.'''
    reason: Forbidden
  paramKind:
    apiVersion: kvm.cloud.sap/v1
    kind: Hypervisor
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: node-agent-gate-eviction-kvm-cloud-sap
spec:
  policyName: node-agent-gate-eviction-kvm-cloud-sap
  validationActions:
  - Deny
  paramRef:
    selector:
      matchLabels:
        node-agent.c5c3.io/gated: 'true'
    parameterNotFoundAction: Allow
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: node-agent-gate-eviction-hypervisor-c5c3-io
spec:
  failurePolicy: Ignore
  matchConstraints:
    resourceRules:
    - apiGroups:
      - hypervisor.c5c3.io
      apiVersions:
      - '*'
      operations:
      - UPDATE
      resources:
      - evictions/status
  matchConditions:
  - name: of-this-host
    expression: params.metadata.name == object.spec.hypervisor && !params.metadata.?annotations[?'node-agent.c5c3.io/let-through'].hasValue()
  - name: is-the-transition
    expression: (object.?status.?conditions.orValue([]).exists(c, c.type == 'PreflightChecksSucceeded'
      && c.status == 'True') && !oldObject.?status.?conditions.orValue([]).exists(c, c.type == 'PreflightChecksSucceeded'
      && c.status == 'True'))
  - name: not-let-through
    expression: '!object.metadata.?annotations[?''node-agent.c5c3.io/let-through''].hasValue()'
  variables:
  - name: found
    expression: object.?status.?conditions.orValue([]).filter(c, c.type == 'GPUEvictable')
  - name: state
    expression: 'size(variables.found) == 0 ? ''The node agent has not set it.'' : ''It is '' + (variables.found[0].reason
      + '': '' + variables.found[0].message.split(''\n'')[0]).find(''^.{0,600}'')'
  validations:
  - expression: variables.found.exists(c, c.status == 'True')
    message: It waits for GPUEvictable=True. See `kubectl describe eviction`.
    messageExpression: '''Eviction '' + object.metadata.name + '' waits for GPUEvictable=True. '' + variables.state
      + '' See `kubectl describe eviction '' + object.metadata.name + ''`, or run `node-agent preflight`
      on the host. The annotation node-agent.c5c3.io/let-through on the Eviction opens this gate.'''
    reason: Forbidden
  paramKind:
    apiVersion: hypervisor.c5c3.io/v1
    kind: Hypervisor
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: node-agent-gate-eviction-hypervisor-c5c3-io
spec:
  policyName: node-agent-gate-eviction-hypervisor-c5c3-io
  validationActions:
  - Deny
  paramRef:
    selector:
      matchLabels:
        node-agent.c5c3.io/gated: 'true'
    parameterNotFoundAction: Allow
