# The rest of the pod is in replica.yaml.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: kernelserve-variables
spec:
  # Never more: a second replica would hold a second, diverging copy of each variable.
  replicas: 1
  serviceName: kernelserve-variables
  selector:
    matchLabels: {app.kubernetes.io/component: variables}
  template:
    metadata:
      labels: {app.kubernetes.io/component: variables}
    spec:
      containers:
        - name: kernelserve
          env:
            - {name: KERNELSERVE_DATA_DIR, value: /data}
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        # Room for a full store twice: a checkpoint is written before the last one is dropped.
        resources:
          requests: {storage: 10Gi}
---
# Its address outlives the pod, so the proxy need not wait for DNS after a restart.
apiVersion: v1
kind: Service
metadata:
  name: kernelserve-variables
spec:
  selector: {app.kubernetes.io/component: variables}
  ports:
    - {name: http, port: 8000, targetPort: http}
