#!/usr/bin/env bash
# Builds deploy/Containerfile without an engine or a registry, and runs `discover` in the image.
# With an argument, it also saves the image there, as an archive.
# It needs root. The base is a minimal Debian 13, which trusts what this machine trusts.
set -euo pipefail
cd "$(dirname "$(realpath "$0")")/.."
work=$(mktemp -d)
trap 'rm -rf --one-file-system "$work"' EXIT
export BUILDAH_ISOLATION=chroot PATH=$PATH:$PWD/.lab/buildah/bin
echo '{"default": [{"type": "insecureAcceptAnything"}]}' >"$work/policy.json"
policy=--signature-policy=$work/policy.json
# buildah would otherwise ask for higher limits than a sandboxed root may have.
limits=(--ulimit "nofile=$(ulimit -Sn):$(ulimit -Hn)" --ulimit nproc=4096:4096)
builder() { buildah --root "$work/storage" --runroot "$work/run" --storage-driver vfs "$@"; }

base=$(builder from "$policy" scratch)
root=$(builder mount "$base")
mmdebstrap --quiet --variant=apt --skip=chroot/mount --dpkgopt=force-unsafe-io \
  --aptopt='APT::Sandbox::User "root"' trixie "$root"
cp /etc/ssl/certs/ca-certificates.crt "$root/etc/site-ca.crt"
builder config --env PIP_CERT=/etc/site-ca.crt --env PATH=/usr/sbin:/usr/bin "$base"
builder commit --quiet --rm "$policy" "$base" base

builder build "$policy" "${limits[@]}" --network host --pull=never \
  --build-arg BASE=localhost/base -f deploy/Containerfile -t node-agent .
container=$(builder from "$policy" "${limits[@]}" --pull=never localhost/node-agent)
builder run --network host -v "$PWD/tests/data:/data:ro" "$container" -- \
  node-agent discover --sysroot /data/capture-v1.tar.gz | tee "$work/found"
grep -q NVIDIA "$work/found"
builder run --network host "$container" -- python3 -c 'import sys; print(sys.version)'
builder run --network host "$container" -- /opt/node-agent/bin/python -c 'import libvirt, grpc'
builder images localhost/node-agent
[ $# = 0 ] || builder push --quiet "$policy" localhost/node-agent "docker-archive:$1:localhost/node-agent:lab"
