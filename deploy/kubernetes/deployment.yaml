# Any number of replicas may run. They share the work through the database.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: evenkeel
spec:
  replicas: 2
  selector:
    matchLabels: { app: evenkeel }
  template:
    metadata:
      labels: { app: evenkeel }
    spec:
      terminationGracePeriodSeconds: 15
      automountServiceAccountToken: false
      # A Service named evenkeel would add variables that begin with EVENKEEL_.
      enableServiceLinks: false
      securityContext: { runAsNonRoot: true, seccompProfile: { type: RuntimeDefault } }
      containers:
        - name: serve
          image: evenkeel:0.1.0
          args: [serve, --listen, "0.0.0.0:8080", --config, /etc/evenkeel/evenkeel.toml]
          envFrom:
            - secretRef: { name: evenkeel }
          ports:
            - { name: http, containerPort: 8080 }
          # Not /readyz: it fails while Kafka is away, which is when people need the dashboard. Alert on it instead.
          readinessProbe:
            httpGet: { path: /healthz, port: http }
          livenessProbe:
            httpGet: { path: /healthz, port: http }
          resources:
            requests: { cpu: 250m, memory: 256Mi }
            limits: { memory: 1Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: config, mountPath: /etc/evenkeel }
            - { name: work, mountPath: /var/lib/evenkeel }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: config, configMap: { name: evenkeel } }
        - { name: work, emptyDir: {} }
        - { name: tmp, emptyDir: {} }
---
apiVersion: v1
kind: Service
metadata:
  name: evenkeel
spec:
  selector: { app: evenkeel }
  ports:
    - { name: http, port: 8080, targetPort: http }
