apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

namespace: kernelserve

resources:
  - ../proxy
  - proxy.yaml
  - stateless.yaml
  - variables.yaml

labels:
  - pairs:
      app.kubernetes.io/name: kernelserve
    includeSelectors: true

# Where you pushed the image built from docker/Dockerfile. docs/deployment.md has the commands.
images:
  - name: kernelserve
    newName: localhost/kernelserve
    newTag: 0.1.0

patches:
  - path: replica.yaml
    target:
      kind: Deployment|StatefulSet
      name: kernelserve-(stateless|variables)
