# One pod on each node that has the label dogear=host: a gateway, and a worker for each device.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: dogear
spec:
  selector:
    matchLabels: {app: dogear}
  updateStrategy:
    rollingUpdate: {maxUnavailable: 1}
  template:
    metadata:
      labels: {app: dogear}
    spec:
      nodeSelector: {dogear: host}
      automountServiceAccountToken: false
      # Or each worker would be a process 1, which ignores SIGTERM while its model loads.
      shareProcessNamespace: true
      # The gateway's pause and drain-limit, each worker's flush-limit, and some to spare.
      terminationGracePeriodSeconds: 780
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      # The workers are sidecars, so they are stopped only after the gateway has finished its replies.
      # They need no probes: one that hangs ends itself, and the gateway knows which are ready.
      initContainers:
        - &worker
          name: worker-a
          command: [dogear-worker, --config=/etc/dogear/dogear.conf, --name=a]
          image: dogear
          restartPolicy: Always
          securityContext: &confined
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          # Threads and the device cache follow these. The pool counts for whichever worker reserves it.
          resources:
            limits: {cpu: "4", memory: 6Gi}  # and nvidia.com/gpu: 1
          volumeMounts:
            - {name: config, mountPath: /etc/dogear, readOnly: true}
            - {name: sockets, mountPath: /run/dogear}
            - {name: pool, mountPath: /dev/shm}
            - {name: disk, mountPath: /var/cache/dogear}
            - {name: models, mountPath: /var/cache/dogear-models}
        - <<: *worker
          name: worker-b
          command: [dogear-worker, --config=/etc/dogear/dogear.conf, --name=b]
      containers:
        - name: gateway
          command: [dogear, gateway, --config=/etc/dogear/dogear.conf]
          image: dogear
          ports:
            - {name: http, containerPort: 8080}
          securityContext: *confined
          resources:
            requests: {cpu: 500m}
            limits: {memory: 3Gi}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
          # /health fails while the model loads, and another gateway would not mend that.
          livenessProbe:
            httpGet: {path: /metrics, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          # It goes on accepting until the picker has heard that the pod is leaving.
          lifecycle:
            preStop:
              sleep: {seconds: 10}
          volumeMounts:
            - {name: config, mountPath: /etc/dogear, readOnly: true}
            - {name: sockets, mountPath: /run/dogear}
            - {name: state, mountPath: /var/lib/dogear}
      volumes:
        - {name: config, configMap: {name: dogear}}
        - {name: sockets, emptyDir: {medium: Memory, sizeLimit: 1Mi}}
        - {name: pool, emptyDir: {medium: Memory, sizeLimit: 2Gi}}
        - {name: disk, persistentVolumeClaim: {claimName: dogear-disk}}
        - {name: models, emptyDir: {}}
        - {name: state, emptyDir: {}}
---
# The disk tier of all hosts. Its storage class must have file locks that hold between nodes.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: dogear-disk
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 100Gi}
---
# For requests that have no prompt to route by.
apiVersion: v1
kind: Service
metadata:
  name: dogear
spec:
  selector: {app: dogear}
  ports:
    - {name: http, port: 8080, targetPort: http}
