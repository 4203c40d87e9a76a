#!/usr/bin/env bash
# Build the images `kernelserve` and `kernelserve-sdk` with no Docker engine and no image registry.
# Needs root, buildah, debootstrap and micromamba (deploy/install-tools.sh installs them).
#
#   SSL_CERT_FILE   certificates to trust while packages are fetched; not kept in the images
#   DEBIAN_MIRROR   where debootstrap gets the base system, if not from its default
set -euo pipefail
cd "$(dirname "$0")/.."

# vfs and chroot ask nothing of the kernel, so this also works inside a container.
buildah() {
    command buildah --storage-driver=vfs "$@"
}

scratch=$(mktemp -d)
trap 'rm -rf --one-file-system "$scratch"' EXIT

# image_of FOLDER NAME
image_of() {
    local container
    container=$(buildah from scratch)
    buildah copy --quiet "$container" "$1" /
    buildah config --env PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "$container"
    buildah commit --quiet --format docker --rm "$container" "$2"
}

have_image() {
    buildah inspect --type image "$1" >/dev/null 2>&1
}

if ! have_image localhost/kernelserve-base; then
    debootstrap --variant=minbase bookworm "$scratch/base" ${DEBIAN_MIRROR:+"$DEBIAN_MIRROR"}
    rm -rf "$scratch"/base/var/cache/apt/archives/*.deb "$scratch"/base/var/lib/apt/lists/*
    image_of "$scratch/base" localhost/kernelserve-base
fi
if ! have_image localhost/kernelserve-micromamba; then
    install -D "$(command -v micromamba)" "$scratch/micromamba/bin/micromamba"
    image_of "$scratch/micromamba" localhost/kernelserve-micromamba
fi

# build TARGET NAME. Only Docker's format keeps the health check.
build() {
    buildah build --file docker/Dockerfile --target "$1" --tag "$2" \
        --isolation chroot --format docker --pull-never --no-cache \
        --build-arg BASE_IMAGE=localhost/kernelserve-base \
        --build-arg MICROMAMBA_IMAGE=localhost/kernelserve-micromamba \
        ${SSL_CERT_FILE:+--secret "id=ca-bundle,src=$SSL_CERT_FILE"} .
}

build server localhost/kernelserve
build sdk localhost/kernelserve-sdk

# buildah leaves a container behind for a stage that has no steps.
for container in $(buildah containers --quiet --filter ancestor=localhost/kernelserve-micromamba); do
    buildah rm "$container" >/dev/null
done
