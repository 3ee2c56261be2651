apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: mccr
spec:
  selector:
    matchLabels:
      app.kubernetes.io/part-of: mccr
  podMetricsEndpoints:
    # The job's metrics, from the driver on the head.
    - port: mccr-metrics
      interval: 15s
    # Ray's own, from every node.
    - port: metrics
      interval: 30s
      authorization:
        credentials:
          name: mccr-ray-token
          key: auth_token
