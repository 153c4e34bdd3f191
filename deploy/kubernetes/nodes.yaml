# Gateways watch this Service's EndpointSlices. Do not set publishNotReadyAddresses, which would
# show every node as ready.
apiVersion: v1
kind: Service
metadata:
  name: aenv-nodes
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: aenv-node
  ports:
    - name: http
      port: 8000
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: aenv-node
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: aenv-node
  updateStrategy:
    rollingUpdate:
      # A home takes one node at a time.
      maxSurge: 0
      maxUnavailable: 1
  template:
    metadata:
      labels:
        app.kubernetes.io/name: aenv-node
    spec:
      nodeSelector:
        kubernetes.io/arch: amd64
        aenv/node: "true"
      # A kubelet that is short of memory or disk evicts any other pod, without its grace period,
      # and this one would be first: the VMs' memory counts as its own.
      priorityClassName: system-node-critical
      # The label alone says where a node runs. A host that loses its pod strands its sandboxes.
      tolerations:
        - operator: Exists
      automountServiceAccountToken: false
      enableServiceLinks: false
      # SIGTERM pauses every sandbox, which writes the memory that each has changed. Those that
      # still run after this long are lost.
      terminationGracePeriodSeconds: 900
      initContainers:
        # Fetches the guest kernel and builds `base`, at a host's first start.
        - name: setup
          image: aenv
          args: [setup]
          env:
            - name: AENV_CONFIG_PATH
              value: /etc/aenv/node.toml
          securityContext:
            privileged: true
          volumeMounts:
            - { name: config, mountPath: /etc/aenv, readOnly: true }
            - { name: home, mountPath: /var/lib/aenv }
      containers:
        - name: node
          image: aenv
          args: [serve, --listen, "0.0.0.0:8000"]
          env:
            - name: AENV_CONFIG_PATH
              value: /etc/aenv/node.toml
          envFrom:
            - secretRef:
                name: aenv-keys
            - secretRef:
                name: aenv-repository
                optional: true
          ports:
            - name: http
              containerPort: 8000
          # No liveness probe and no memory limit: the VMs are in this container, and whatever
          # kills it ends them. orchestrator.max_memory_mib bounds what they are promised.
          readinessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests: { cpu: "1", memory: 2Gi }
          securityContext:
            privileged: true
          # The default is under /dev, which is the host's.
          terminationMessagePath: /tmp/termination-log
          volumeMounts:
            - { name: config, mountPath: /etc/aenv, readOnly: true }
            - { name: home, mountPath: /var/lib/aenv }
            # ublk's devices appear after the container has started.
            - { name: dev, mountPath: /dev }
      volumes:
        - name: config
          configMap:
            name: aenv-node
        # The next pod finds the node's ID, its journal and its paused sandboxes here.
        - name: home
          hostPath: { path: /var/lib/aenv, type: DirectoryOrCreate }
        - name: dev
          hostPath: { path: /dev, type: Directory }
