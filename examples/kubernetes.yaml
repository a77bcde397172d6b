# Two replicas, each on a GPU of its own. They do not start without a key, so first:
#   kubectl create secret generic portfire --from-literal=api-key=YOUR_KEY
# The secret may also hold `api-keys`, one for each further client.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: portfire
spec:
  replicas: 2
  selector:
    matchLabels: {app: portfire}
  template:
    metadata:
      labels: {app: portfire}
    spec:
      # SIGTERM lets the running replies finish.
      terminationGracePeriodSeconds: 300
      securityContext:
        runAsNonRoot: true
        # For AMD, the number of the group that owns /dev/kfd on your nodes.
        supplementalGroups: [992]
      containers:
        - name: portfire
          # Built from the Dockerfile; or portfire:cuda.
          image: portfire:rocm
          args: [serve, --host, 0.0.0.0, --model, HuggingFaceTB/SmolLM2-135M-Instruct]
          env:
            - name: PORTFIRE_API_KEY
              valueFrom:
                secretKeyRef: {name: portfire, key: api-key}
            - name: PORTFIRE_API_KEYS
              valueFrom:
                secretKeyRef: {name: portfire, key: api-keys, optional: true}
          ports:
            - {name: http, containerPort: 8080}
          resources:
            limits:
              amd.com/gpu: 1  # or nvidia.com/gpu: 1
          # Half an hour to download the model and compile its kernels.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          # The port closes on SIGTERM, so the service must stop sending first.
          lifecycle:
            preStop:
              sleep: {seconds: 5}
          volumeMounts:
            - {name: cache, mountPath: /cache}
      volumes:
        - {name: cache, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: portfire
spec:
  selector: {app: portfire}
  ports:
    - {port: 8080, targetPort: http}
