# A small head, and up to eight spot GPU workers that start from zero. See docs/clusters.md.
# Replace every placeholder that starts with YOUR_.
cluster_name: ray-fair
max_workers: 8
upscaling_speed: 8
idle_timeout_minutes: 5
auth_mode: token

provider:
  type: aws
  region: us-east-1
  # Ray's default stops idle nodes, whose disks are still billed.
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: YOUR_REGISTRY/ray-fair:0.1.0
  container_name: ray-fair
  run_options:
    # The store and MLflow are outside the cluster, so they persist after it is deleted.
    - --env RAY_FAIR_STORE=s3://YOUR_BUCKET/store
    - --env MLFLOW_TRACKING_URI=http://YOUR_MLFLOW_PRIVATE_ADDRESS:5000
    - --ulimit nofile=65536:65536
  worker_run_options:
    # Ray adds only --runtime=nvidia, which exposes no GPU unless the container requests one.
    - --gpus all
    - --env NVIDIA_VISIBLE_DEVICES=all

head_node_type: head
available_node_types:
  head:
    # With no CPU resources, the head runs no training.
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.xlarge
      <<: &machine
        # An Ubuntu image with Docker, NVIDIA driver 580 or newer and its container toolkit.
        ImageId: YOUR_AMI
        SubnetIds: [YOUR_SUBNET]
        # Without this, Ray makes a group that opens SSH to the world.
        SecurityGroupIds: [YOUR_SECURITY_GROUP]
        BlockDeviceMappings:
          - DeviceName: /dev/sda1
            Ebs: {VolumeSize: 200, VolumeType: gp3}
      IamInstanceProfile: {Name: YOUR_HEAD_PROFILE}
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 8, GPU: 1}
    node_config:
      InstanceType: g5.2xlarge
      <<: *machine
      IamInstanceProfile: {Name: YOUR_WORKER_PROFILE}
      # Remove this for on-demand instances.
      InstanceMarketOptions: {MarketType: spot}

# The image has all dependencies. Ray's defaults would install a nightly build of Ray.
setup_commands: []
head_setup_commands: []
head_start_ray_commands:
  - ray stop
  - >-
    ray start --head --port=6379 --num-cpus=0 --dashboard-host=127.0.0.1
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
