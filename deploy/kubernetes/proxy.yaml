# Callers use this Service. Its pods route on the Kernelserve-State header.
apiVersion: v1
kind: Service
metadata:
  name: kernelserve
spec:
  selector: {app.kubernetes.io/component: proxy}
  # Each proxy has its own table of which replica holds a sequence.
  sessionAffinity: ClientIP
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: kernelserve-proxy
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/component: proxy}
  template:
    metadata:
      labels: {app.kubernetes.io/component: proxy}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 120
      securityContext:
        runAsNonRoot: true
        runAsUser: 99
        runAsGroup: 99
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: haproxy
          image: haproxy:3.0-alpine
          ports:
            - {name: http, containerPort: 8000}
            - {name: admin, containerPort: 8404}
          env:
            # The pod's address may be IPv4 or IPv6. Loopback is for `kubectl port-forward`.
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - {name: LISTEN, value: "$(POD_IP):8000,127.0.0.1:8000"}
            - {name: ADMIN_LISTEN, value: "$(POD_IP):8404,127.0.0.1:8404"}
            # HAProxy ignores search domains, so the names are given in full.
            - name: NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
            - name: STATELESS
              value: kernelserve-stateless.$(NAMESPACE).svc.cluster.local:8000
            - name: VARIABLES
              value: kernelserve-variables.$(NAMESPACE).svc.cluster.local:8000
          resources:
            requests: {cpu: 100m, memory: 128Mi}
            limits: {memory: 512Mi}
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
          # Keep accepting until every node has taken this pod out of the Service.
          lifecycle:
            preStop:
              exec: {command: [sleep, "5"]}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /usr/local/etc/haproxy, readOnly: true}
      volumes:
        - name: config
          configMap: {name: kernelserve-proxy}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: kernelserve-proxy
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/component: proxy}
