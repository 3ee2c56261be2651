# The Ray pods' identity. It has no rights in Kubernetes; annotate it to give it a cloud role for S3.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: mccr-ray
automountServiceAccountToken: false
