# Untried. A Ray cluster whose head also runs the daemon. It needs:
#   an image `tailrace` with `pip install '.[ray]'`, which brings Ray 2.52 or later
#   a ReadWriteMany claim `tailrace`
#   a secret `ray`, with a `token` from `ray get-auth-token --generate`
# Reach the daemon with `kubectl port-forward` to port 7800 of the head.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: tailrace
spec:
  headGroupSpec:
    rayStartParams: {num-cpus: "0"}
    template:
      spec:
        terminationGracePeriodSeconds: 630 # Raise it to twice the time of a checkpoint.
        volumes: &volumes
          - {name: shared, persistentVolumeClaim: {claimName: tailrace}}
          - {name: shm, emptyDir: {medium: Memory}}
        containers:
          - name: ray-head
            image: tailrace
            env: &env
              - {name: RAY_AUTH_MODE, value: token}
              - {name: RAY_AUTH_TOKEN, valueFrom: {secretKeyRef: {name: ray, key: token}}}
              - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
              - {name: TAILRACE_HOME, value: /shared/tailrace}
              - {name: HF_HOME, value: /shared/hf}
            volumeMounts: &mounts
              - {name: shared, mountPath: /shared}
              - {name: shm, mountPath: /dev/shm}
            resources:
              limits: {cpu: "4", memory: 16Gi}
          - name: daemon
            image: tailrace
            # A driver needs a Ray node beside it. Submit with cluster.launcher=ray, and with
            # cluster.gpus if the job should wait for workers that have not joined yet.
            command: [bash, -c]
            args:
              - >-
                until ray start --address=127.0.0.1:6379 --num-cpus=0; do sleep 2; done;
                exec tailrace serve
            env: *env
            volumeMounts: *mounts
            resources:
              limits: {cpu: "8", memory: 32Gi}
  workerGroupSpecs:
    - groupName: gpus
      replicas: 4
      minReplicas: 1
      maxReplicas: 16
      rayStartParams: {}
      template:
        spec:
          volumes: *volumes
          containers:
            - name: ray-worker
              image: tailrace
              env: *env
              volumeMounts: *mounts
              resources:
                limits: {cpu: "64", memory: 512Gi, nvidia.com/gpu: "8"}
