apiVersion: v1
kind: ServiceAccount
metadata:
  name: mccr-nightly
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: mccr-nightly
rules:
  # Kubernetes cannot limit `create` to a name.
  - apiGroups: [ray.io]
    resources: [rayjobs]
    verbs: [create]
  - apiGroups: [ray.io]
    resources: [rayjobs]
    resourceNames: [mccr-nightly, mccr-nightly-run]
    verbs: [get]
  - apiGroups: [ray.io]
    resources: [rayjobs]
    resourceNames: [mccr-nightly-run]
    verbs: [delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: mccr-nightly
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: mccr-nightly
subjects:
  - kind: ServiceAccount
    name: mccr-nightly
