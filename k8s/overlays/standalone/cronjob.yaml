apiVersion: batch/v1
kind: CronJob
metadata:
  name: mccr-standalone
  labels: &labels
    app.kubernetes.io/part-of: mccr
spec:
  schedule: "0 2 * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  startingDeadlineSeconds: 7200
  jobTemplate:
    spec:
      backoffLimit: 2
      activeDeadlineSeconds: 72000
      ttlSecondsAfterFinished: 604800
      podFailurePolicy:
        rules:
          # An evicted pod checkpoints and costs no attempt. Bad input and a run that is held back get no second one.
          - {action: Ignore, onPodConditions: [{type: DisruptionTarget}]}
          - {action: FailJob, onExitCodes: {operator: In, values: [2, 3]}}
      template:
        metadata:
          labels: *labels
        spec:
          restartPolicy: Never
          # An attempt that hangs leaves time for the next two.
          activeDeadlineSeconds: 21600
          # Time to finish a step and write its checkpoint.
          terminationGracePeriodSeconds: 120
          serviceAccountName: mccr-ray
          automountServiceAccountToken: false
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            runAsGroup: 1000
            fsGroup: 1000
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: mccr
              image: mccr-dist
              # A Job's pods share its uid, so a retry resumes. The workers share the pod's CPUs.
              command: [mccr, run, /etc/mccr/job.yaml, --workers, "2", --run-id, nightly-$(JOB_UID)]
              env:
                - name: JOB_UID
                  valueFrom:
                    fieldRef:
                      fieldPath: metadata.labels['batch.kubernetes.io/controller-uid']
              envFrom:
                - secretRef: {name: mccr-s3}
              ports:
                - {name: mccr-metrics, containerPort: 9464}
              terminationMessagePolicy: FallbackToLogsOnError
              securityContext:
                allowPrivilegeEscalation: false
                readOnlyRootFilesystem: true
                capabilities: {drop: [ALL]}
              resources:
                requests: {cpu: "8", memory: 32Gi, ephemeral-storage: 10Gi}
                limits: {cpu: "8", memory: 32Gi, ephemeral-storage: 50Gi}
              volumeMounts:
                - {name: job, mountPath: /etc/mccr, readOnly: true}
                - {name: shared-mem, mountPath: /dev/shm}
                - {name: tmp, mountPath: /tmp}
          volumes:
            - name: job
              configMap: {name: mccr-job}
            # Larger than embedded Ray's object store, which is 15% of the memory limit.
            - name: shared-mem
              emptyDir: {medium: Memory, sizeLimit: 6Gi}
            - name: tmp
              emptyDir: {}
