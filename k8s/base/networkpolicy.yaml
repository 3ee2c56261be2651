# Whoever reaches Ray's ports with the token can run code, and torch's rendezvous port has no authentication at all.
# Egress is open, since where S3, DNS and the API server are differs from cluster to cluster.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: mccr
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/part-of: mccr
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/part-of: mccr
    # The KubeRay operator asks the head how the job is doing. Name the namespace that it runs in.
    - from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: ray-system
          podSelector:
            matchLabels:
              app.kubernetes.io/component: kuberay-operator
      ports:
        - port: 8265
    # Prometheus reads the job's metrics and Ray's. Name the namespace that it runs in.
    - from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: monitoring
      ports:
        - port: 9464
        - port: 8080
