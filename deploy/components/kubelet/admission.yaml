apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: node-agent-own-annotation
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: ["*"]
        operations: [UPDATE]
        resources: [nodes, pods]
  matchConditions:
    - name: is-an-agent
      expression: >-
        request.userInfo.username == 'system:serviceaccount:node-agent:node-agent'
        || 'node-agents' in request.userInfo.groups
  variables:
    - name: node
      expression: >-
        request.userInfo.username.startsWith('node-agent:')
        ? request.userInfo.username.substring(11)
        : request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')
    - name: owner
      expression: >-
        request.resource.resource == 'nodes' ? request.name : oldObject.spec.?nodeName.orValue('')
  validations:
    - expression: variables.node != '' && variables.owner == variables.node
      message: an agent may annotate only its own node and that node's pods
      reason: Forbidden
    - expression: >-
        object.?spec == oldObject.?spec
        && object.metadata.?labels == oldObject.metadata.?labels
        && object.metadata.?finalizers == oldObject.metadata.?finalizers
        && object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences
        && [object, oldObject].all(side, side.metadata.?annotations.orValue({}).all(key,
        key == 'nvidia.com/gpu-topo'
        || object.metadata.?annotations[?key] == oldObject.metadata.?annotations[?key]))
      message: an agent may change only the annotation nvidia.com/gpu-topo
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: node-agent-own-annotation
spec:
  policyName: node-agent-own-annotation
  validationActions: [Deny]
