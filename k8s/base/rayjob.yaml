apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: mccr
  labels:
    app.kubernetes.io/part-of: mccr
spec:
  entrypoint: mccr run /etc/mccr/job.yaml
  # The submitter pod keeps the job's log after the cluster is gone.
  submissionMode: K8sJobMode
  # KubeRay would retry whatever the exit code, and under a new run id.
  backoffLimit: 0
  preRunningDeadlineSeconds: 1800
  activeDeadlineSeconds: 21600
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 60
  submitterPodTemplate:
    metadata:
      labels: &labels
        app.kubernetes.io/part-of: mccr
    spec:
      restartPolicy: Never
      serviceAccountName: mccr-ray
      automountServiceAccountToken: false
      securityContext: &pod-security
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: ray-job-submitter
          image: mccr-dist
          securityContext: &container-security
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {cpu: "1", memory: 1Gi}
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions:
      mode: token
      # KubeRay does not create a Secret that is named: docs/kubernetes.md#2-create-the-namespace-and-two-secrets does.
      secretName: mccr-ray-token
    # The head runs the driver, and no task that asks for a CPU.
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
        object-store-memory: "1000000000"
      template:
        metadata:
          labels: *labels
        spec:
          serviceAccountName: mccr-ray
          automountServiceAccountToken: false
          securityContext: *pod-security
          containers:
            - name: ray-head
              image: mccr-dist
              securityContext: *container-security
              envFrom: &s3
                - secretRef:
                    name: mccr-s3
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: metrics, containerPort: 8080}
                - {name: mccr-metrics, containerPort: 9464}
              resources:
                requests: {cpu: "2", memory: 8Gi, ephemeral-storage: 4Gi}
                limits: {cpu: "2", memory: 8Gi, ephemeral-storage: 20Gi}
              volumeMounts:
                - {name: job, mountPath: /etc/mccr, readOnly: true}
                - {name: shared-mem, mountPath: /dev/shm}
                - {name: tmp, mountPath: /tmp}
          volumes:
            - name: job
              configMap:
                name: mccr-job
            # Larger than the object store, or Ray falls back to the disk. It counts towards the memory limit.
            - name: shared-mem
              emptyDir: {medium: Memory, sizeLimit: 2Gi}
            - name: tmp
              emptyDir: {}
    workerGroupSpecs:
      - groupName: workers
        replicas: 1
        rayStartParams:
          object-store-memory: "4000000000"
        template:
          metadata:
            labels: *labels
          spec:
            serviceAccountName: mccr-ray
            automountServiceAccountToken: false
            securityContext: *pod-security
            containers:
              - name: ray-worker
                image: mccr-dist
                securityContext: *container-security
                envFrom: *s3
                ports:
                  - {name: metrics, containerPort: 8080}
                resources:
                  requests: {cpu: "4", memory: 16Gi, ephemeral-storage: 10Gi}
                  limits: {cpu: "4", memory: 16Gi, ephemeral-storage: 50Gi}
                volumeMounts:
                  - {name: shared-mem, mountPath: /dev/shm}
                  - {name: tmp, mountPath: /tmp}
            volumes:
              - name: shared-mem
                emptyDir: {medium: Memory, sizeLimit: 5Gi}
              - name: tmp
                emptyDir: {}
