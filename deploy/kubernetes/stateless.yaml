# The rest of the pod is in replica.yaml.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: kernelserve-stateless
spec:
  # Cluster DNS may cache for 30 s. The proxy must see a new pod before an old one goes.
  minReadySeconds: 35
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 25%}
  selector:
    matchLabels: {app.kubernetes.io/component: stateless}
  template:
    metadata:
      labels: {app.kubernetes.io/component: stateless}
    spec:
      containers:
        - name: kernelserve
          env:
            - {name: KERNELSERVE_VARIABLES, value: "false"}
            # Keep serving until the proxy has seen readiness fail.
            - {name: KERNELSERVE_DRAIN_DELAY, value: "3"}
---
# Headless, so that the proxy sees each pod and balances calls rather than connections.
apiVersion: v1
kind: Service
metadata:
  name: kernelserve-stateless
spec:
  clusterIP: None
  selector: {app.kubernetes.io/component: stateless}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: kernelserve-stateless
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: kernelserve-stateless}
  minReplicas: 2
  maxReplicas: 16
  metrics:
    - type: Resource
      resource:
        name: cpu
        # Of the request, which is all that a pod on a busy node may get.
        target: {type: Utilization, averageUtilization: 90}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: kernelserve-stateless
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/component: stateless}
