# ../monitoring and Ray's own metrics, for the overlays that use KubeRay.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: mccr
resources:
  - ../monitoring
  - podmonitor.yaml
replacements:
  - source: {kind: PrometheusRule, fieldPath: metadata.labels}
    targets:
      - select: {kind: PodMonitor, name: mccr-ray}
        fieldPaths: [metadata.labels]
        options: {create: true}
