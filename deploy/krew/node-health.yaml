# package.sh fills in the address and the checksums, once the archives exist. See docs/kubectl.md.
apiVersion: krew.googlecontainertools.github.com/v1alpha2
kind: Plugin
metadata:
  name: node-health
spec:
  version: v0.1.0
  shortDescription: Show which nodes are broken, by cause and switch
  description: |
    Shows the faults that node-health agents have found, grouped by cause and
    by switch. It explains a node's alerts, lists its history, writes a ticket
    for the data centre, and silences or clears alerts.
  caveats: |
    For completion, link kubectl_complete-node_health from this plugin's folder
    into a folder on your PATH.
  platforms:
    - selector:
        matchLabels: {os: linux, arch: amd64}
      uri: https://example.com/kubectl-node-health-linux-amd64.tar.gz
      sha256: "0000000000000000000000000000000000000000000000000000000000000000"
      bin: kubectl-node_health
    - selector:
        matchLabels: {os: linux, arch: arm64}
      uri: https://example.com/kubectl-node-health-linux-arm64.tar.gz
      sha256: "0000000000000000000000000000000000000000000000000000000000000000"
      bin: kubectl-node_health
    - selector:
        matchLabels: {os: darwin, arch: amd64}
      uri: https://example.com/kubectl-node-health-darwin-amd64.tar.gz
      sha256: "0000000000000000000000000000000000000000000000000000000000000000"
      bin: kubectl-node_health
    - selector:
        matchLabels: {os: darwin, arch: arm64}
      uri: https://example.com/kubectl-node-health-darwin-arm64.tar.gz
      sha256: "0000000000000000000000000000000000000000000000000000000000000000"
      bin: kubectl-node_health
