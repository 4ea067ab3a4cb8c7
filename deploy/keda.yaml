# KEDA adds pods to kubernetes.yaml's StatefulSet while requests wait, or while pools are full.
# Give it your Prometheus, and take `replicas` out of the StatefulSet.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: pdloop
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: StatefulSet, name: pdloop}
  minReplicaCount: 1
  maxReplicaCount: 8
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        # A new pod takes minutes to start, and an old one has a warm cache.
        scaleUp:
          policies: [{type: Pods, value: 1, periodSeconds: 120}]
        scaleDown:
          stabilizationWindowSeconds: 600
  # Each threshold is for one pod.
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus.monitoring:9090
        query: sum(avg_over_time(pdloop_num_requests_waiting[1m]))
        threshold: "8"
    - type: prometheus
      metadata:
        serverAddress: http://prometheus.monitoring:9090
        query: sum(max by (instance) (avg_over_time(pdloop_kv_cache_usage_perc[1m])))
        threshold: "0.8"
