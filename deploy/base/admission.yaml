apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: node-agent-own-objects
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [kvm.cloud.sap, hypervisor.c5c3.io]
        apiVersions: ["*"]
        operations: ["*"]
        resources: [hypervisors, hypervisors/status, evictions/status]
      - apiGroups: [scheduling.koordinator.sh]
        apiVersions: ["*"]
        operations: ["*"]
        resources: [devices]
      - apiGroups: [coordination.k8s.io]
        apiVersions: ["*"]
        operations: ["*"]
        resources: [leases]
      - apiGroups: [""]
        apiVersions: ["*"]
        operations: [CREATE]
        resources: [events]
  matchConditions:
    - name: is-an-agent
      expression: >-
        request.userInfo.username == 'system:serviceaccount:node-agent:node-agent'
        || 'node-agents' in request.userInfo.groups
  variables:
    # A pod's token names its node. One that is bound to no pod names none, and may write nothing.
    - name: node
      expression: >-
        request.userInfo.username.startsWith('node-agent:')
        ? request.userInfo.username.substring(11)
        : request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')
    # A place for a restart of Nova belongs to the host that holds it.
    - name: owner
      expression: >-
        request.resource.resource == 'leases' && request.name.startsWith('node-agent.nova-restart.')
        ? (request.operation == 'CREATE' ? object : oldObject).?spec.?holderIdentity.orValue('')
        : request.resource.resource in ['hypervisors', 'devices', 'leases'] ? request.name
        : request.resource.resource == 'evictions' ? oldObject.spec.hypervisor
        : object.involvedObject.?kind.orValue('') == 'Hypervisor' ? object.involvedObject.name
        : '/'
    - name: changesSpec
      expression: >-
        request.resource.resource == 'hypervisors' && request.?subResource.orValue('') == ''
  validations:
    - expression: variables.node != '' && variables.owner == variables.node
      messageExpression: >-
        'the agent of "' + variables.node + '" may write only to its own host\'s objects'
      reason: Forbidden
    - expression: >-
        !variables.changesSpec || [object.?spec.orValue({}), oldObject.?spec.orValue({})].all(side,
        side.all(key, key == 'customTraits' || object.?spec[?key] == oldObject.?spec[?key]))
      message: of the spec, an agent may change only customTraits
      reason: Forbidden
    - expression: >-
        !variables.changesSpec || (
        object.metadata.?labels == oldObject.metadata.?labels
        && object.metadata.?annotations == oldObject.metadata.?annotations
        && object.metadata.?finalizers == oldObject.metadata.?finalizers
        && object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences)
      message: an agent may not change the metadata
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: node-agent-own-objects
spec:
  policyName: node-agent-own-objects
  validationActions: [Deny]
