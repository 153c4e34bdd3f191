apiVersion: v1
kind: Namespace
metadata:
  name: aenv-system
  labels:
    pod-security.kubernetes.io/enforce: privileged
