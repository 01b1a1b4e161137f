# One sweep on KubeRay, with up to eight GPU workers that start from zero. See docs/clusters.md.
# Replace every placeholder that starts with YOUR_.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: ray-fair
spec:
  entrypoint: python -m ray_fair.sweep fairtag_grid --set device=cuda
  shutdownAfterJobFinishes: true
  activeDeadlineSeconds: 86400
  # Running the command again resumes it, so a lost head loses no finished work.
  backoffLimit: 2
  # The store and MLflow are outside the cluster, so they persist after it is deleted.
  # RAY_FAIR_NODE_TYPES repeats workerGroupSpecs, which Ray does not expose to a job.
  runtimeEnvYAML: |
    env_vars:
      RAY_FAIR_STORE: s3://YOUR_BUCKET/store
      MLFLOW_TRACKING_URI: http://YOUR_MLFLOW_SERVICE.YOUR_NAMESPACE.svc.cluster.local:5000
      RAY_FAIR_NODE_TYPES: "{gpu: {resources: {CPU: 4, GPU: 1}, max_workers: 8}}"
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    autoscalerOptions: {version: v2, idleTimeoutSeconds: 300}
    headGroupSpec:
      # Reachable from inside Kubernetes only.
      serviceType: ClusterIP
      # With no CPU resources, the head runs no training.
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          # It gives access to the bucket, through your cloud's workload identity.
          serviceAccountName: YOUR_SERVICE_ACCOUNT
          containers:
            - name: head
              image: YOUR_REGISTRY/ray-fair:0.1.0
              resources:
                limits: {cpu: "4", memory: 16Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            serviceAccountName: YOUR_SERVICE_ACCOUNT
            # For spot machines, add your provider's nodeSelector and toleration.
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: worker
                image: YOUR_REGISTRY/ray-fair:0.1.0
                resources:
                  limits: {cpu: "4", memory: 24Gi, nvidia.com/gpu: "1"}
