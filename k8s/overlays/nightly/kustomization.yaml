# A run every night. The RayJob becomes a suspended template, which the CronJob's pod copies.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: mccr
resources:
  - ../cpu # or ../gpu
  - rbac.yaml
  - cronjob.yaml
patches:
  - target: {kind: RayJob}
    patch: |
      - op: replace
        path: /metadata/name
        value: mccr-nightly
      - op: add
        path: /spec/suspend
        value: true
replacements:
  - source:
      kind: RayJob
      fieldPath: spec.submitterPodTemplate.spec.containers.0.image
    targets:
      - select: {kind: CronJob}
        fieldPaths: [spec.jobTemplate.spec.template.spec.containers.0.image]
