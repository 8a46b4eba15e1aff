# A standing cluster for `offrl submit`, which grows from 0 to 64 GPUs. docs/guides/cluster.md says what to set first.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: offrl
spec:
  rayVersion: "2.61.0"
  authOptions: {mode: token}
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    idleTimeoutSeconds: 600  # longer than the gap between two stages
  headGroupSpec:
    rayStartParams: {num-cpus: "0"}  # the head runs only the driver
    template:
      spec:
        restartPolicy: Never
        volumes: [{name: scratch, emptyDir: {}}]
        containers:
          - name: head
            volumeMounts: [{name: scratch, mountPath: /tmp}]
            image: &image offrl:0.1.0
            env: [{name: NVIDIA_VISIBLE_DEVICES, value: void}]  # or the image would show it its node's GPUs
            envFrom: &secrets [{secretRef: {name: offrl-store}}]
            resources:
              requests: &head {cpu: "4", memory: 16Gi}
              limits: *head
  workerGroupSpecs:
    - groupName: gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 8
      rayStartParams: {}
      template:
        spec:
          restartPolicy: Never
          volumes:
            - {name: shm, emptyDir: {medium: Memory}}  # NCCL needs more than the default 64 MB
            - {name: scratch, emptyDir: {}}  # models and checkpoints pass through /tmp
          tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
          containers:
            - name: worker
              image: *image
              envFrom: *secrets
              volumeMounts: [{name: shm, mountPath: /dev/shm}, {name: scratch, mountPath: /tmp}]
              resources:
                requests: &worker {cpu: "64", memory: 512Gi, nvidia.com/gpu: "8"}
                limits: *worker
