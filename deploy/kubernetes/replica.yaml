# What the stateless replicas and the one for variables have in common. A patch for both.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    spec:
      automountServiceAccountToken: false
      # The Service named kernelserve would otherwise add KERNELSERVE_* variables of its own.
      enableServiceLinks: false
      # Time to finish accepted work and write the last checkpoint.
      terminationGracePeriodSeconds: 120
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: kernelserve
          image: kernelserve
          ports:
            - {name: http, containerPort: 8000}
          env:
            - name: KERNELSERVE_API_KEY
              valueFrom:
                secretKeyRef: {name: kernelserve, key: api-key}
            - {name: KERNELSERVE_MODELS, value: /models}
            - {name: KERNELSERVE_RELOAD_INTERVAL, value: "2"}
            - {name: KERNELSERVE_DRAIN_TIMEOUT, value: "60"}
          # The CPU limit sets the number of kernel threads. The memory limit is the budget that
          # the server derives its own limits from. The requests fit two nodes of 2 vCPUs and 4 GiB.
          resources:
            requests: {cpu: 500m, memory: 1Gi}
            limits: {cpu: "2", memory: 2Gi}
          # Models and the checkpoint load before the port opens.
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
      volumes:
        # Replace with a volume that holds your model folders.
        - name: models
          emptyDir: {}
