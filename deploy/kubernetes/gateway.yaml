apiVersion: v1
kind: Service
metadata:
  name: aenv-gateway
spec:
  selector:
    app.kubernetes.io/name: aenv-gateway
  ports:
    - name: http
      port: 8080
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: aenv-gateway
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: aenv-gateway
  template:
    metadata:
      labels:
        app.kubernetes.io/name: aenv-gateway
    spec:
      serviceAccountName: aenv-gateway
      enableServiceLinks: false
      nodeSelector:
        kubernetes.io/arch: amd64
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: aenv-gateway
      # The preStop hook, and then gateway.shutdown_grace_secs.
      terminationGracePeriodSeconds: 40
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: gateway
          image: aenv
          args: [gateway]
          env:
            - name: AENV_CONFIG_PATH
              value: /etc/aenv/gateway.toml
          envFrom:
            - secretRef:
                name: aenv-keys
          ports:
            - name: http
              containerPort: 8080
          readinessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
          # Restarting a gateway does nothing for nodes that are down.
          livenessProbe:
            tcpSocket: { port: http }
          lifecycle:
            # The Service sends connections here until every host has heard of the pod's end.
            preStop:
              exec:
                command: [sleep, "5"]
          resources:
            requests: { cpu: 500m, memory: 256Mi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - { name: config, mountPath: /etc/aenv, readOnly: true }
      volumes:
        - name: config
          configMap:
            name: aenv-gateway
