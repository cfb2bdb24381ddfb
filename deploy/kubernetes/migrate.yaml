# Run it before each rollout, under the new version's name. Change shop_app to the role that the services use.
apiVersion: batch/v1
kind: Job
metadata:
  name: evenkeel-migrate-0-1-0
spec:
  backoffLimit: 3
  ttlSecondsAfterFinished: 86400
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      # A Service named evenkeel would add variables that begin with EVENKEEL_.
      enableServiceLinks: false
      securityContext: { runAsNonRoot: true, seccompProfile: { type: RuntimeDefault } }
      containers:
        - name: migrate
          image: evenkeel:0.1.0
          args: [migrate, --grant, shop_app, --config, /etc/evenkeel/evenkeel.toml]
          envFrom:
            - secretRef: { name: evenkeel }
            # Its EVENKEEL_DATABASE_URL is the owner's, and wins since it comes last.
            - secretRef: { name: evenkeel-owner }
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
