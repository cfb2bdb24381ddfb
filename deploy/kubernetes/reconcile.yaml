# For a job that has no `schedule` of its own, or where no `serve` runs.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: evenkeel-payments
spec:
  schedule: "30 10 * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      # Running a period again changes nothing twice.
      backoffLimit: 6
      template:
        spec:
          restartPolicy: Never
          automountServiceAccountToken: false
          # A Service named evenkeel would add variables that begin with EVENKEEL_.
          enableServiceLinks: false
          securityContext: { runAsNonRoot: true, seccompProfile: { type: RuntimeDefault } }
          containers:
            - name: reconcile
              image: evenkeel:0.1.0
              args: [reconcile, payments, --config, /etc/evenkeel/evenkeel.toml]
              envFrom:
                - secretRef: { name: evenkeel }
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
