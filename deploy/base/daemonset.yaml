apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: node-agent
  namespace: node-agent
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: node-agent
  updateStrategy:
    rollingUpdate:
      maxUnavailable: 2%
  template:
    metadata:
      labels:
        app.kubernetes.io/name: node-agent
    spec:
      serviceAccountName: node-agent
      priorityClassName: system-node-critical
      enableServiceLinks: false
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: nova.openstack.cloud.sap/virt-driver, operator: Exists}
      tolerations:
        # It decommissions while the node is offboarded. With a time limit, the operator would
        # wait for this pod to go.
        - {key: kvm.cloud.sap/offboarding, operator: Exists, effect: NoExecute}
        # Gardener keeps this taint until onboarding ends, and onboarding waits for the agent.
        - {key: node.gardener.cloud/critical-components-not-ready, operator: Exists, effect: NoSchedule}
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: node-agent
          image: hypervisor-node-agent
          args:
            - --config-dir=/etc/node-agent/settings
            - --config-dir=/etc/node-agent/credentials
            - run
          env:
            - name: OS_DEFAULT__HOST
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
          ports:
            - {name: metrics, containerPort: 9415}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 2
            # A host that is starting all its guests leaves the agent little processor time.
            failureThreshold: 300
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 30
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 30
            timeoutSeconds: 5
          resources:
            requests: {cpu: 10m, memory: 128Mi}
            limits: {memory: 192Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
            capabilities:
              drop: [ALL]
              # To read nova.conf, whoever owns it, and the kernel log.
              add: [DAC_READ_SEARCH, SYSLOG]
          volumeMounts:
            - {name: settings, mountPath: /etc/node-agent/settings, readOnly: true}
            - {name: credentials, mountPath: /etc/node-agent/credentials, readOnly: true}
            - {name: state, mountPath: /var/lib/node-agent}
            - {name: scratch, mountPath: /tmp}
            - {name: libvirt, mountPath: /run/libvirt, readOnly: true}
            - {name: nova, mountPath: /etc/nova, readOnly: true}
            - {name: mdevctl, mountPath: /etc/mdevctl.d, readOnly: true}
            - {name: vfio, mountPath: /dev/vfio, readOnly: true}
      volumes:
        - name: settings
          configMap: {name: node-agent}
        - name: credentials
          secret: {secretName: node-agent, defaultMode: 0400}
        - name: state
          hostPath: {path: /var/lib/node-agent, type: DirectoryOrCreate}
        - name: scratch
          emptyDir: {medium: Memory, sizeLimit: 1Mi}
        - name: libvirt
          hostPath: {path: /run/libvirt, type: DirectoryOrCreate}
        - name: nova
          hostPath: {path: /etc/nova, type: DirectoryOrCreate}
        - name: mdevctl
          hostPath: {path: /etc/mdevctl.d, type: DirectoryOrCreate}
        - name: vfio
          hostPath: {path: /dev/vfio, type: DirectoryOrCreate}
