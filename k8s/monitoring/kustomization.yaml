# Optional: needs the Prometheus Operator.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: mccr
resources:
  - podmonitor.yaml
  - prometheusrule.yaml
labels:
  # What your Prometheus selects monitors and rules by. For kube-prometheus-stack it is the Helm release's name.
  - pairs:
      release: prometheus
