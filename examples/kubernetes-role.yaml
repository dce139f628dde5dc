# A namespace for worker groups, and the permissions that a Butler needs in it:
#   kubectl apply -f examples/kubernetes-role.yaml
apiVersion: v1
kind: Namespace
metadata:
  name: scaler
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: scaler-butler
  namespace: scaler
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: scaler-butler
  namespace: scaler
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, list, delete]
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: scaler-butler
  namespace: scaler
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: scaler-butler
subjects:
  - kind: ServiceAccount
    name: scaler-butler
    namespace: scaler
