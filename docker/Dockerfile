# Build from the root of the repository: docker build -f docker/Dockerfile -t kernelserve .
# Behind a proxy that signs TLS itself, add: --secret id=ca-bundle,src=FILE

# Any Debian or Ubuntu with glibc 2.34 or later.
ARG BASE_IMAGE=debian:bookworm-slim
# Only /bin/micromamba is taken from this one.
ARG MICROMAMBA_IMAGE=mambaorg/micromamba:2.3.3

FROM ${MICROMAMBA_IMAGE} AS micromamba


FROM ${BASE_IMAGE} AS python
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/*
COPY --from=micromamba /bin/micromamba /usr/local/bin/
ENV MAMBA_ROOT_PREFIX=/opt/mamba \
    MAMBA_SSL_VERIFY=/etc/ssl/certs/ca-certificates.crt \
    PIP_CERT=/etc/ssl/certs/ca-certificates.crt \
    PIP_ROOT_USER_ACTION=ignore
RUN --mount=type=secret,id=ca-bundle,target=/etc/ssl/certs/ca-certificates.crt \
    micromamba create -qy -p /opt/kernelserve --override-channels -c conda-forge python=3.12 pip \
    && micromamba clean -qy --force-pkgs-dirs
WORKDIR /src


FROM python AS sdk-build
COPY client client
RUN --mount=type=secret,id=ca-bundle,target=/etc/ssl/certs/ca-certificates.crt \
    /opt/kernelserve/bin/pip install --no-cache-dir ./client


FROM python AS server-build
# The compiler has an environment of its own, which stays behind in this stage.
RUN --mount=type=secret,id=ca-bundle,target=/etc/ssl/certs/ca-certificates.crt \
    micromamba install -qy -p /opt/kernelserve --override-channels -c conda-forge \
        'onednn=3.*=omp*' tini \
    && micromamba create -qy -p /opt/toolchain --override-channels -c conda-forge cxx-compiler \
    && micromamba clean -qy --force-pkgs-dirs
COPY . .
RUN --mount=type=secret,id=ca-bundle,target=/etc/ssl/certs/ca-certificates.crt \
    micromamba run -p /opt/toolchain /opt/kernelserve/bin/pip install --no-cache-dir . \
        -C cmake.define.KERNELSERVE_ONEDNN_ROOT=/opt/kernelserve
# conda's Python brings a linker and headers, for building extensions.
RUN rm -rf /opt/kernelserve/include /opt/kernelserve/compiler_compat \
        /opt/kernelserve/*-conda-linux-gnu /opt/kernelserve/bin/*-ld


FROM ${BASE_IMAGE} AS runtime
RUN groupadd --gid 10001 kernelserve \
    && useradd --no-log-init --uid 10001 --gid 10001 kernelserve \
    && install -d -o 10001 -g 10001 /data
ENV PATH=/opt/kernelserve/bin:$PATH \
    PYTHONUNBUFFERED=1
# By number, so that Kubernetes can tell that it is not root.
USER 10001:10001


# Python and the SDK alone, for jobs: --target sdk
FROM runtime AS sdk
COPY --from=sdk-build /opt/kernelserve /opt/kernelserve
ENTRYPOINT ["python"]


FROM runtime AS server
COPY --from=server-build /opt/kernelserve /opt/kernelserve
COPY --chmod=644 docker/healthcheck.py /opt/kernelserve/healthcheck.py
ENV HF_HOME=/data/huggingface \
    KERNELSERVE_HOST=:: \
    KERNELSERVE_PORT=8000
# So a volume at /data keeps the variables, with no setting.
WORKDIR /data
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=5m \
    CMD ["python", "-I", "-S", "/opt/kernelserve/healthcheck.py"]
# Process 1 would ignore a SIGTERM that comes while Python is still importing.
ENTRYPOINT ["tini", "--", "kernelserve"]
CMD ["serve"]
