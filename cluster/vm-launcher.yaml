# Spot GPU machines on AWS: ray up cluster/vm-launcher.yaml. docs/guides/cluster.md says what to set first.
cluster_name: offrl
max_workers: 8
idle_timeout_minutes: 10
provider: {type: aws, region: us-west-2}
auth: {ssh_user: ubuntu}
docker:
  image: offrl:0.1.0
  container_name: offrl
  run_options: [--user root, --ulimit nofile=65536:65536]
file_mounts:
  ~/.ray/auth_token: ~/.ray/auth_token
head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # the head runs only the driver
    node_config:
      InstanceType: m6i.xlarge
      BlockDeviceMappings: &disk [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 300}}]
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {}
    node_config:
      InstanceType: g6e.12xlarge
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: {Name: ray-autoscaler-v1}  # workers need it to reach S3
      BlockDeviceMappings: *disk
setup_commands: []
head_setup_commands: [pip install boto3]
head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
