# A KubeRay job with eight one-GPU workers. This has never run on Kubernetes: the tests run the same
# driver against a Ray cluster of several nodes on one machine.
#
# The image needs a CUDA build of torch and `pip install '.[ray]'` from this repository. Only the head
# mounts the volume, which holds the job, its table, its state and its output.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: batchgen-tickets
spec:
  entrypoint: batchgen run /data/job.yaml --set cluster.address=auto --workers 8 --log-format json
  backoffLimit: 3 # each retry resumes
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    headGroupSpec:
      rayStartParams: {num-cpus: "0", disable-usage-stats: "true"} # its cores are the driver's
      template:
        spec:
          containers:
            - name: head
              image: YOUR_IMAGE
              resources:
                limits: {cpu: 4, memory: 8Gi}
              volumeMounts:
                - {name: data, mountPath: /data}
          volumes:
            - name: data
              persistentVolumeClaim: {claimName: YOUR_CLAIM}
    workerGroupSpecs:
      - groupName: gpus
        replicas: 8
        minReplicas: 8
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: YOUR_IMAGE
                resources:
                  limits: {cpu: 8, memory: 32Gi, nvidia.com/gpu: 1}
