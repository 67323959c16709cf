# An example, which has never been applied to a cluster.
# One daemon on each node. A pod uses it by mounting the host's /run/gcd at /run/gcd, and having
# 61000 among its supplementalGroups. Set both images to where you have pushed deploy/Containerfile.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: gcdd
spec:
  selector:
    matchLabels: {app: gcdd}
  template:
    metadata:
      labels: {app: gcdd}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 330
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      securityContext:
        fsGroup: 61000
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        # The kubelet makes a host's directories for root.
        - name: own-directories
          image: gcd:latest
          command: [chown, "61000:61000", /run/gcd, /var/cache/gcd]
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [CHOWN]}
          volumeMounts:
            - {name: socket, mountPath: /run/gcd}
            - {name: cache, mountPath: /var/cache/gcd}
      containers:
        - name: gcdd
          image: gcd:latest
          env:
            - {name: GCD_MAX_SIZE, value: 20 GiB}
            # If the secret gcd-remote exists, its `url` and `key` add the remote tier.
            - name: GCD_REMOTE
              valueFrom:
                secretKeyRef: {name: gcd-remote, key: url, optional: true}
            - {name: GCD_REMOTE_KEY_FILE, value: /etc/gcd/key}
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {cpu: "8", memory: 8Gi}
          readinessProbe:
            exec:
              command: [gcd-stat]
            periodSeconds: 30
            timeoutSeconds: 15
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: socket, mountPath: /run/gcd}
            - {name: cache, mountPath: /var/cache/gcd}
            - {name: remote, mountPath: /etc/gcd, readOnly: true}
      volumes:
        - name: socket
          hostPath: {path: /run/gcd, type: DirectoryOrCreate}
        - name: cache
          hostPath: {path: /var/cache/gcd, type: DirectoryOrCreate}
        - name: remote
          secret: {secretName: gcd-remote, optional: true, defaultMode: 0440}
