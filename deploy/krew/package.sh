#!/bin/sh
# Builds this machine's archive of the kubectl plugin into FOLDER. It then writes the krew manifest
# there, for all the archives in that folder, as they will be served under URL.
set -eu
[ $# = 2 ] || { echo "usage: $0 FOLDER URL" >&2; exit 2; }
folder=$1 url=${2%/} here=$(dirname "$0")
platform=$(uname -s | tr '[:upper:]' '[:lower:]')-$(uname -m | sed 's/x86_64/amd64/; s/aarch64/arm64/')

scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT
cargo install --locked --path "$here/../../kubectl-node-health" --root "$scratch"
cp "$here"/../../LICENSE-* "$scratch/bin"
mkdir -p "$folder"
tar -czf "$folder/kubectl-node-health-$platform.tar.gz" -C "$scratch/bin" .

{
  sed -n '2,/^  platforms:/p' "$here/node-health.yaml"
  for archive in "$folder"/kubectl-node-health-*.tar.gz; do
    name=${archive##*/}
    platform=${name#kubectl-node-health-}
    platform=${platform%.tar.gz}
    cat <<END
    - selector:
        matchLabels: {os: ${platform%-*}, arch: ${platform#*-}}
      uri: $url/$name
      sha256: "$(openssl dgst -sha256 -r "$archive" | cut -d ' ' -f 1)"
      bin: kubectl-node_health
END
  done
} >"$folder/node-health.yaml"
