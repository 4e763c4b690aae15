# kubectl apply -f deploy/kuberay.yaml, once KubeRay 1.6 or newer is installed and the nodes can pull
# the image that the Dockerfile builds. Pods must be able to reach each other on any TCP port.
#
# The checkpoint outlives the job's pods, so a retry or a new job resumes from it. The volume comes
# from the default storage class, and `kubectl delete -f` deletes it too.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: replica-checkpoints
spec:
  accessModes: [ReadWriteOnce]  # only the head writes checkpoints
  resources:
    requests: {storage: 10Gi}
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: replica-train
spec:
  entrypoint: python /opt/replica/deploy/train.py --ray 4 --checkpoint /checkpoints/train
  backoffLimit: 3  # each retry has a new cluster
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: 2.61.0  # as in the Dockerfile
    authOptions:
      mode: token  # this Ray does not start without one, so KubeRay must hand it out
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"  # the head holds the client and the coordinator, and no worker
      template:
        spec:
          securityContext:
            fsGroup: 1000  # so that the image's user can write to the volume
          volumes:
            - name: checkpoints
              persistentVolumeClaim: {claimName: replica-checkpoints}
          containers:
            - name: ray-head
              image: replica:0.2.0.dev0
              volumeMounts:
                - {name: checkpoints, mountPath: /checkpoints}
              resources:
                requests: {cpu: "1", memory: 4Gi}
                limits: {cpu: "2", memory: 4Gi}
    workerGroupSpecs:
      - groupName: workers
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams:
          num-cpus: "2"
        template:
          spec:
            containers:
              - name: ray-worker
                image: replica:0.2.0.dev0
                resources:
                  requests: {cpu: "2", memory: 4Gi}
                  limits: {cpu: "2", memory: 4Gi}
