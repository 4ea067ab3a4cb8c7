# One pod is one whole cluster. First push the image, and make the keys:
#   kubectl create secret generic pdloop --from-literal=api-key=KEY --from-literal=admin-key=OTHER
apiVersion: v1
kind: ConfigMap
metadata:
  name: pdloop
data:
  config.yaml: |
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    prefill: 1
    decode: 1
    cluster:
      drain_timeout_s: 100
---
apiVersion: apps/v1
# Unlike a Deployment's, each of its pods finds the caches of the one that it replaces.
kind: StatefulSet
metadata:
  name: pdloop
spec:
  replicas: 2
  serviceName: pdloop
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: pdloop}
  template:
    metadata:
      labels: {app: pdloop}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      # Longer than the pause before SIGTERM and the drain together.
      terminationGracePeriodSeconds: 120
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
      containers:
        - name: pdloop
          image: pdloop:latest
          imagePullPolicy: IfNotPresent
          args: [--config, /etc/pdloop/config.yaml]
          ports:
            - {name: http, containerPort: 8000}
          env:
            - name: PDLOOP_API_KEY
              valueFrom: {secretKeyRef: {name: pdloop, key: api-key}}
            - name: PDLOOP_ADMIN_KEY
              valueFrom: {secretKeyRef: {name: pdloop, key: admin-key}}
          resources:
            # For GPUs, add nvidia.com/gpu with one for each rank of each worker.
            limits: {cpu: "4", memory: 8Gi}
          # The port answers before the model is downloaded, so no probe has to allow for that.
          startupProbe:
            httpGet: {path: /health/live, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /health/live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          lifecycle:
            # The pod goes on serving until every balancer has taken it out.
            preStop:
              exec: {command: [sleep, "10"]}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/pdloop, readOnly: true}
            - {name: cache, mountPath: /cache}
            - {name: sockets, mountPath: /tmp}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - {name: config, configMap: {name: pdloop}}
        - {name: sockets, emptyDir: {}}
        # NCCL and UCX need more than a container's 64 MB. What they use counts as the pod's memory.
        - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: 1Gi}}
  volumeClaimTemplates:
    - metadata: {name: cache}
      spec:
        accessModes: [ReadWriteOnce]
        # The model's weights, and room for compiled kernels.
        resources: {requests: {storage: 20Gi}}
---
apiVersion: v1
kind: Service
metadata:
  name: pdloop
spec:
  selector: {app: pdloop}
  ports:
    - {name: http, port: 80, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: pdloop
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: pdloop}
