# Untried: this image has never been built. From the repository's root:
#   docker build -f deploy/docker/Dockerfile -t gpulease .
FROM rust:1-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo build --release --locked

FROM debian:bookworm-slim
RUN useradd --system --user-group gpulease && install -d -o gpulease -g gpulease -m 700 /var/lib/gpulease
COPY --from=build /src/target/release/gpulease /usr/local/bin/
# The NVIDIA Container Toolkit then mounts NVML, which is all of the driver that an agent needs.
ENV NVIDIA_DRIVER_CAPABILITIES=utility
ENV GPULEASE_STATE_DIR=/var/lib/gpulease
USER gpulease
ENTRYPOINT ["gpulease"]
