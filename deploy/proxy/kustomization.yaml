# Lets deploy/kubernetes use the same haproxy.cfg as Compose.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
configMapGenerator:
  - name: kernelserve-proxy
    files: [haproxy.cfg]
