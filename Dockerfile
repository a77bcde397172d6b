# docker build --target rocm -t portfire:rocm .    (or cuda, or vulkan)
# docs/install.md has the lines that run them. To be reached, `serve` needs --host 0.0.0.0 and PORTFIRE_API_KEY.

FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo install --locked --path crates/cli --root /usr/local && mkdir /empty

# The same packages as the wheel's `cuda` extra. The driver comes from the host.
FROM python:3.13-slim AS nvrtc
RUN pip install --no-cache-dir --target /packages \
    nvidia-cuda-cccl==13.0.85 nvidia-cuda-crt==13.0.88 nvidia-cuda-nvrtc==13.0.88 nvidia-cuda-runtime==13.0.96

FROM debian:trixie-slim AS base
# Debian drops old versions of its packages, so none is pinned.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates curl \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /usr/local/bin/portfire /usr/local/bin/
COPY --from=build --chown=10001:10001 /empty /cache
ENV HOME=/cache XDG_CACHE_HOME=/cache
VOLUME /cache
EXPOSE 8080
# The port opens once the model is downloaded and its kernels compiled.
HEALTHCHECK --start-period=30m CMD ["curl", "--fail", "--silent", "--noproxy", "*", "http://127.0.0.1:8080/health"]
ENTRYPOINT ["portfire"]

FROM base AS vulkan
# hadolint ignore=DL3008
RUN apt-get update && apt-get install --yes --no-install-recommends libvulkan1 mesa-vulkan-drivers \
    && rm -rf /var/lib/apt/lists/*
USER 10001:10001

FROM base AS cuda
COPY --from=nvrtc /packages/nvidia/cu13 /usr/local/cuda
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001:10001

# Debian's ROCm is too old, so this repeats `base` on AMD's image, which has curl.
FROM rocm/dev-ubuntu-24.04:6.4.4 AS rocm
COPY --from=build /usr/local/bin/portfire /usr/local/bin/
COPY --from=build --chown=10001:10001 /empty /cache
ENV HOME=/cache XDG_CACHE_HOME=/cache
VOLUME /cache
EXPOSE 8080
HEALTHCHECK --start-period=30m CMD ["curl", "--fail", "--silent", "--noproxy", "*", "http://127.0.0.1:8080/health"]
ENTRYPOINT ["portfire"]
USER 10001:10001
