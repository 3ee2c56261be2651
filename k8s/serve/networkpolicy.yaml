apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: mccr-serve
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: mccr-serve
  policyTypes: [Ingress]
  ingress:
    # Name the namespaces that the site and Prometheus run in.
    - from:
        - namespaceSelector:
            matchExpressions:
              - {key: kubernetes.io/metadata.name, operator: In, values: [site, monitoring]}
      ports:
        - port: 8000
