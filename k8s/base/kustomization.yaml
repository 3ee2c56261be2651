# Apply an overlay, not this: the overlay names the image and sizes the workers.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: mccr
resources:
  - namespace.yaml
  - serviceaccount.yaml
  - networkpolicy.yaml
  - rayjob.yaml
configMapGenerator:
  # The name ends in a hash of the content, so an edit never reaches a run in progress.
  - name: mccr-job
    files:
      - job.yaml
configurations:
  - references.yaml
