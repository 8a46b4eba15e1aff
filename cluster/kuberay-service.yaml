# Serves a model as replicas. To roll in a new one, change `model` and apply this again.
# The secret offrl-serve holds OFFRL_TOKEN, and offrl-store the keys of the bucket.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: offrl
spec:
  serveConfigV2: |
    applications:
      - name: offrl
        import_path: offrl.serving.replicas:build
        args:
          model: s3://BUCKET/run/models/click
          log: s3://BUCKET/clicks/
          explore: true
          replicas: 2
          cpus: 4
          gpus: 1
  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          containers:
            - name: head
              image: &image offrl:0.1.0
              env: [{name: NVIDIA_VISIBLE_DEVICES, value: void}]  # or the image would show it its node's GPUs
              envFrom: &secrets [{secretRef: {name: offrl-store}}, {secretRef: {name: offrl-serve}}]
              resources:
                requests: &head {cpu: "2", memory: 8Gi}
                limits: *head
    workerGroupSpecs:
      - groupName: gpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
            containers:
              - name: worker
                image: *image
                envFrom: *secrets
                resources:
                  requests: &worker {cpu: "4", memory: 32Gi, nvidia.com/gpu: "1"}
                  limits: *worker
