# docs/guides/docker.md has the build arguments. The file uses nothing that only BuildKit understands.
ARG BASE_IMAGE=debian:trixie-slim
ARG RUST_IMAGE=rust:1.95-slim-trixie


FROM ${BASE_IMAGE} AS system
# Triton compiles its driver at run time, so the compiler and Python's headers stay in the image.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates gcc libc6-dev python3-dev python3-venv tini \
    && rm -r /var/lib/apt/lists/* \
    && python3 -m venv /opt/graft
ENV VIRTUAL_ENV=/opt/graft PATH=/opt/graft/bin:$PATH UV_NO_CACHE=1


# Cuts the lock into lists. A later layer is built again only if the content of its own list changes.
FROM system AS lists
WORKDIR /lists
COPY requirements.lock pyproject.toml ./
ARG TORCH_BACKEND=
# uv keeps the versions in its output file where it can, and another index may lack the locked torch.
RUN grep '^uv==' requirements.lock > uv.txt \
    && pip install --quiet --no-cache-dir --requirement uv.txt \
    && cp requirements.lock build.txt \
    && uv pip compile --quiet --no-header --no-annotate --group build --output-file build.txt \
    && cp requirements.lock runtime.txt \
    && uv pip compile --quiet --no-header --no-annotate pyproject.toml --output-file runtime.txt \
        ${TORCH_BACKEND:+--torch-backend "$TORCH_BACKEND"} $([ "$TORCH_BACKEND" = cpu ] || echo --extra stk) \
    && grep -E '^(torch=|triton=|nvidia-|cuda-)' runtime.txt > torch.txt


FROM system AS installer
COPY --from=lists /lists/uv.txt /lists/
RUN pip install --quiet --no-cache-dir --requirement /lists/uv.txt


FROM installer AS dependencies
ARG TORCH_BACKEND=
# Bytecode is compiled here because a read-only root could never keep it.
COPY --from=lists /lists/torch.txt /lists/
RUN uv pip install --no-deps --compile-bytecode --requirements /lists/torch.txt \
    ${TORCH_BACKEND:+--torch-backend "$TORCH_BACKEND"}
COPY --from=lists /lists/runtime.txt /lists/
RUN uv pip install --no-deps --compile-bytecode --requirements /lists/runtime.txt


FROM ${RUST_IMAGE} AS crates
WORKDIR /source/router
# An empty program builds the crates that the router depends on.
COPY router/Cargo.toml router/Cargo.lock ./
RUN mkdir src && echo 'fn main() {}' | tee build.rs > src/main.rs && cargo build --release --locked


FROM crates AS router
COPY proto/graft_proto/*.proto ../proto/graft_proto/
COPY router ./
# /info reports these two.
ARG GIT_SHA
ARG DOCKER_LABEL
# Copied files keep their times, by which cargo would take the empty program for the newer one.
RUN touch build.rs src/main.rs && cargo build --release --locked && strip -o /graft-router target/release/graft-router


FROM installer AS wheel
RUN apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends g++
COPY --from=lists /lists/build.txt /lists/
RUN uv pip install --requirements /lists/build.txt
WORKDIR /source
# The kernels are built apart and put among the Python files, so that a change to those compiles nothing.
COPY CMakeLists.txt ./
COPY server/csrc server/csrc
RUN cmake -G Ninja -B build -D CMAKE_BUILD_TYPE=Release -D GRAFT_BUILD_ROUTER=OFF \
        -D nanobind_DIR="$(python -m nanobind --cmake_dir)" \
    && cmake --build build && cmake --install build --prefix server --strip
COPY pyproject.toml LICENSE ./
COPY proto proto
COPY common common
COPY store store
COPY launcher launcher
COPY tools tools
COPY server server
RUN uv build --wheel --no-build-isolation --config-setting wheel.cmake=false --out-dir /wheels


FROM dependencies
# Any user may fill a new volume, which takes the mode of the folder that it covers.
RUN install -d -m 1777 /data
# Nothing is written outside /data and /tmp. Triton loads libraries from its cache, which Docker forbids in a
# tmpfs. Some clusters, such as GKE, put the GPU's driver under /usr/local/nvidia.
# A container has no adapters but those that were mounted or copied in, so callers may name any folder.
ENV PORT=80 \
    HUGGINGFACE_HUB_CACHE=/data \
    ADAPTER_ROOT=/data:/ \
    TRITON_CACHE_DIR=/data/graft-triton \
    HF_XET_CACHE=/tmp/xet \
    HF_MODULES_CACHE=/tmp/modules \
    CUDA_CACHE_PATH=/tmp/cuda \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64
EXPOSE 80
# The port opens only after the download and the warm-up.
HEALTHCHECK --start-period=1h --interval=10s --timeout=10s CMD ["graft-health"]
ENTRYPOINT ["tini", "--", "lorax-launcher"]
CMD ["--json-output"]
COPY scripts/container_health.py /usr/local/bin/graft-health
COPY --from=router /graft-router /opt/graft/bin/
COPY --from=wheel /wheels /wheels
RUN uv pip install --no-deps --compile-bytecode /wheels/*.whl && uv pip check
