# A small head, and up to eight spot GPU workers that start from zero. See docs/clusters.md.
# Replace every placeholder that starts with YOUR_.
cluster_name: ray-fair
max_workers: 8
upscaling_speed: 8
idle_timeout_minutes: 5
auth_mode: token

provider:
  type: gcp
  project_id: YOUR_PROJECT
  region: us-central1
  availability_zone: us-central1-a
  # No node has a public address, so run `ray up` from inside the network.
  use_internal_ips: true

auth:
  ssh_user: ubuntu

docker:
  image: YOUR_REGISTRY/ray-fair:0.1.0
  container_name: ray-fair
  run_options:
    # The store and MLflow are outside the cluster, so they persist after it is deleted.
    - --env RAY_FAIR_STORE=gs://YOUR_BUCKET/store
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
      machineType: n2-standard-4
      <<: &machine
        disks:
          - boot: true
            autoDelete: true
            type: PERSISTENT
            initializeParams:
              diskSizeGb: 200
              # An Ubuntu image with Docker, NVIDIA driver 580 or newer and its container toolkit.
              sourceImage: YOUR_IMAGE
        networkInterfaces:
          - subnetwork: projects/YOUR_PROJECT/regions/us-central1/subnetworks/YOUR_SUBNET
        # Ray creates this account for the head. Workers need it to reach the bucket.
        serviceAccounts:
          - email: ray-autoscaler-sa-v1@YOUR_PROJECT.iam.gserviceaccount.com
            scopes: [https://www.googleapis.com/auth/cloud-platform]
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 8, GPU: 1}
    node_config:
      machineType: g2-standard-8
      <<: *machine
      # For on-demand machines, keep only onHostMaintenance.
      scheduling:
        provisioningModel: SPOT
        instanceTerminationAction: DELETE
        onHostMaintenance: TERMINATE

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
