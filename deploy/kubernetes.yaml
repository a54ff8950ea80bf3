# Three nodes, which clients reach at raftlog-0.raftlog:7400 and so on. It needs the image in a
# registry of yours, and the secret `raftlog`: see docs/deploy.md.

apiVersion: v1
kind: Service
metadata:
  name: raftlog
spec:
  clusterIP: None
  # The nodes must find each other before any is ready.
  publishNotReadyAddresses: true
  selector: {app: raftlog}
  ports:
    - {name: clients, port: 7400}
    - {name: peers, port: 7500}
    - {name: https, port: 7600}
---
# For Kafka clients, also from outside. A worker node has at most one pod, and its port leads only there.
apiVersion: v1
kind: Service
metadata:
  name: raftlog-kafka
spec:
  type: NodePort
  externalTrafficPolicy: Local
  selector: {app: raftlog}
  ports:
    - {name: kafka, port: 7700, nodePort: 30700}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: raftlog
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: raftlog}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: raftlog
spec:
  serviceName: raftlog
  replicas: 3
  # Founding waits for all three.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: raftlog}
  template:
    metadata:
      labels: {app: raftlog}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {app: raftlog}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: raftlog
          image: raftlog
          args:
            - serve
            - --name=$(POD)
            - --data-dir=/data/node
            - --listen=0.0.0.0:7400
            - --peer-listen=0.0.0.0:7500
            - --http-listen=0.0.0.0:7600
            - --advertise=$(POD).raftlog:7400
            - --kafka-listen=0.0.0.0:7700
            - --kafka-advertise=$(WORKER):30700
            - --cluster=raftlog-0=raftlog-0.raftlog:7500,raftlog-1=raftlog-1.raftlog:7500,raftlog-2=raftlog-2.raftlog:7500
            - --set=tls.ca=/secrets/ca.pem
            - --set=tls.cert=/secrets/$(POD).pem
            - --set=tls.key=/secrets/$(POD).key
            - --set=auth.tokens=/secrets/tokens.toml
            - --set=log.format=json
          env:
            - name: POD
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            - name: WORKER
              valueFrom:
                fieldRef: {fieldPath: status.hostIP}
          ports:
            - {name: clients, containerPort: 7400}
            - {name: peers, containerPort: 7500}
            - {name: https, containerPort: 7600}
            - {name: kafka, containerPort: 7700}
          livenessProbe:
            httpGet: {path: /healthz, port: https, scheme: HTTPS}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: https, scheme: HTTPS}
            periodSeconds: 5
            timeoutSeconds: 4
          resources:
            requests: {cpu: "1", memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: secrets, mountPath: /secrets, readOnly: true}
      volumes:
        - name: secrets
          # 0440 in octal.
          secret: {secretName: raftlog, defaultMode: 288}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 100Gi}
