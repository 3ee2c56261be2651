apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: mccr-ray
spec:
  selector:
    matchLabels:
      app.kubernetes.io/part-of: mccr
  podMetricsEndpoints:
    # Ray's own metrics, from every node, with the RayJob's token.
    - port: metrics
      interval: 30s
      authorization:
        credentials:
          name: mccr-ray-token
          key: auth_token
