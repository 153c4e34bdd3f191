# Nodes on every host labelled aenv/node=true, behind two gateways. See docs/deploy.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: aenv-system

resources:
  - namespace.yaml
  - rbac.yaml
  - nodes.yaml
  - gateway.yaml

# Set these to where you have pushed the image.
images:
  - name: aenv
    newName: aenv
    newTag: 0.1.0

# A change to a file replaces the pods that read it. For nodes, that pauses their sandboxes.
configMapGenerator:
  - name: aenv-node
    files: [node.toml]
  - name: aenv-gateway
    files: [gateway.toml]
