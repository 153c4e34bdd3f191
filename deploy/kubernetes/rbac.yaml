# A gateway reads where the nodes are and how many there should be, and nothing else. Nodes get no token.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: aenv-gateway
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: aenv-discovery
rules:
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  - apiGroups: [apps]
    resources: [daemonsets]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: aenv-discovery
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: aenv-discovery
subjects:
  - kind: ServiceAccount
    name: aenv-gateway
