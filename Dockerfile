FROM python:3.11-slim

# It compiles the CPU's kernels now, and Triton needs it at run time.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev && rm -r /var/lib/apt/lists
# The CPU build of torch is a tenth of the size. Build with TORCH_INDEX=https://pypi.org/simple for CUDA 13,
# which needs an NVIDIA driver of version 580 or later on the host.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
COPY requirements.lock /src/
RUN pip install --no-cache-dir --index-url "$TORCH_INDEX" "$(grep '^torch==' /src/requirements.lock)"
COPY pyproject.toml build_hook.py README.md LICENSE /src/
COPY app /src/app
COPY workers /src/workers
COPY migrations /src/migrations
COPY grafana /src/grafana
RUN pip install --no-cache-dir --constraint /src/requirements.lock '/src[s3,sftp]' \
    && useradd --uid 10001 --create-home prefixq \
    && install --directory --owner prefixq /data /data/files /data/checkpoints /data/cache

USER prefixq
ENV PREFIXQ_DATA_DIR=/data XDG_CACHE_HOME=/data/cache
ENTRYPOINT ["prefixq"]
