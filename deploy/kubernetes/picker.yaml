# The endpoint picker, which chooses a host for each request. There is one, since its memory of which
# host saw which prefix is its own.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: dogear-picker
spec:
  selector:
    matchLabels: {app: dogear-picker}
  template:
    metadata:
      labels: {app: dogear-picker}
    spec:
      serviceAccountName: dogear-picker
      # Replies stream through it, so it waits as long as a gateway does.
      terminationGracePeriodSeconds: 630
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: picker
          image: ghcr.io/llm-d/llm-d-router-endpoint-picker:v0.10.0
          args:
            - --pool-name=dogear
            - --pool-namespace=$(NAMESPACE)
            - --config-file=/config/picker-config.yaml
            - --drain-timeout=10m
            - --tracing=false
          env:
            - {name: NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
          ports:
            - {name: grpc, containerPort: 9002}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          resources:
            requests: {cpu: "1", memory: 1Gi}
          readinessProbe:
            grpc: {port: 9003, service: inference-extension}
            periodSeconds: 2
          livenessProbe:
            grpc: {port: 9003, service: liveness}
            initialDelaySeconds: 5
          volumeMounts:
            - {name: config, mountPath: /config, readOnly: true}
      volumes:
        - {name: config, configMap: {name: dogear-picker}}
---
apiVersion: v1
kind: Service
metadata:
  name: dogear-picker
spec:
  selector: {app: dogear-picker}
  ports:
    - {name: grpc, port: 9002, appProtocol: kubernetes.io/h2c}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: dogear-picker
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: dogear-picker
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch]
  - apiGroups: [inference.networking.k8s.io]
    resources: [inferencepools]
    verbs: [get, list, watch]
  # It watches these wherever the cluster defines them.
  - apiGroups: [llm-d.ai, inference.networking.x-k8s.io]
    resources: [inferenceobjectives, inferencemodelrewrites]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: dogear-picker
subjects:
  - {kind: ServiceAccount, name: dogear-picker}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: dogear-picker}
