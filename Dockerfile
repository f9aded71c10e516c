# One image for gateways and workers. docs/kubernetes.md says how to build and push it.
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS build
RUN python -m venv /opt/tidegate
ENV PATH=/opt/tidegate/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /src

# torch is most of the image, so it comes before the source and survives edits in the build cache.
# Its default build for Linux brings CUDA and Triton. An index of CPU builds gives a far smaller image.
ARG TORCH_INDEX_URL=
COPY constraints.txt ./
RUN if [ -n "$TORCH_INDEX_URL" ]; then \
        pip install -c constraints.txt --no-deps --index-url "$TORCH_INDEX_URL" torch; \
    fi \
    && pip install -c constraints.txt torch

COPY pyproject.toml README.md ./
COPY engine_worker engine_worker
COPY gateway gateway
COPY readiness readiness
COPY tidegate tidegate
RUN pip install -c constraints.txt .

FROM ${BASE}
# Triton compiles at run time, with gcc and the base image's Python headers. Without them a CUDA worker
# falls back to its slow path.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --create-home tidegate
COPY --from=build /opt/tidegate /opt/tidegate

# Some clusters mount the GPU's driver at /usr/local/nvidia and leave finding it to the image.
ENV PATH=/opt/tidegate/bin:$PATH \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    PYTHONUNBUFFERED=1

# By number, since Kubernetes can't check runAsNonRoot against a name.
USER 10001:10001
WORKDIR /home/tidegate
EXPOSE 8000
# Beyond loopback it needs a key: docker run -e TIDEGATE_API_KEY -p 8000:8000 IMAGE. Without one it says so and exits.
CMD ["tidegate", "serve", "--host", "0.0.0.0"]
