# Prometheus alerts. Set the two limits on latency to what you have promised your own users.
groups:
  - name: pdloop
    rules:
      - alert: PdloopIsUnreachable
        expr: up == 0 and on (instance) last_over_time(pdloop_worker_up[1h])
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The router of {{ $labels.instance }} does not answer."
      - alert: PdloopHasNoWorker
        expr: sum by (instance, model_name) (pdloop_worker_up) == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "No worker of {{ $labels.instance }} is ready."
      - alert: PdloopRequestsFail
        expr: |
          sum by (instance, model_name) (rate(pdloop_http_requests_total{route=~"/v1/.*", status=~"5.."}[5m]))
            / sum by (instance, model_name) (rate(pdloop_http_requests_total{route=~"/v1/.*"}[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Over 1% of the requests to {{ $labels.instance }} fail."
      - alert: PdloopStreamsFail
        expr: increase(pdloop_request_success_total{finished_reason="error"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Replies of {{ $labels.instance }} have ended with an error."
      - alert: PdloopLosesWorkers
        expr: increase(pdloop_worker_failures_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has lost a worker; its log has the cause."
      - alert: PdloopHandoffsFail
        expr: increase(pdloop_handoff_failures_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Hand-offs fail on {{ $labels.instance }}; check the network between its workers."
      - alert: PdloopHasQuarantinedPages
        expr: pdloop_kv_pages_quarantined > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Reads of {{ $labels.worker }} do not end, and hold its pages."
      - alert: PdloopIsOverloaded
        expr: sum by (instance, model_name) (rate(pdloop_http_requests_total{status="429"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refuses requests; add workers."
      - alert: PdloopPreempts
        expr: sum by (instance, worker) (rate(pdloop_num_preemptions_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The KV pool of {{ $labels.worker }} is too small for its load."
      - alert: PdloopFirstTokensAreLate
        expr: histogram_quantile(0.9, rate(pdloop_time_to_first_token_seconds_bucket[5m])) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A tenth of the first tokens of {{ $labels.instance }} take over 10 s; add prefill workers."
      - alert: PdloopStreamsStall
        expr: histogram_quantile(0.99, rate(pdloop_inter_token_latency_seconds_bucket[5m])) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "1% of the token gaps of {{ $labels.instance }} are over 0.5 s; add decode workers."
