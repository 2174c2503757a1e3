# Gives node-problem-detector's pods the binary, the agent's socket and the plugin configs.
spec:
  template:
    spec:
      containers:
        - name: node-problem-detector
          volumeMounts:
            - {name: node-health-bin, mountPath: /var/lib/node-health/bin, readOnly: true}
            - {name: node-health-socket, mountPath: /run/node-health, readOnly: true}
            - {name: node-health-plugins, mountPath: /etc/node-health-plugins, readOnly: true}
      volumes:
        # Folders, not files: an upgrade replaces the binary, and a restart the socket.
        - name: node-health-bin
          hostPath: {path: /var/lib/node-health/bin, type: DirectoryOrCreate}
        - name: node-health-socket
          hostPath: {path: /run/node-health, type: DirectoryOrCreate}
        - name: node-health-plugins
          configMap: {name: node-health-plugins}
