# The worker image, with Scaler from this checkout. See docs/containers.md.
#
#   podman build --file Containerfile --tag localhost/scaler-worker --build-arg PACKAGES="numpy pandas" .

# Its Python must have the same minor version as the clients'.
ARG BASE=python:3.15-slim
FROM ${BASE}

# The user owns the environment, so that a pool's set-up lines can install packages.
RUN useradd --uid 10001 --create-home scaler && install -d -o scaler /opt/scaler
USER 10001
WORKDIR /home/scaler
RUN python3 -m venv /opt/scaler
ENV PATH=/opt/scaler/bin:$PATH

# Scaler's extras, such as "redis,s3", and what the tasks import.
ARG EXTRAS=""
ARG PACKAGES=""
COPY pyproject.toml README.md LICENSE /opt/scaler-source/
COPY src /opt/scaler-source/src
RUN pip install --no-cache-dir "/opt/scaler-source${EXTRAS:+[$EXTRAS]}" $PACKAGES

ENTRYPOINT ["python3", "-m", "scaler", "worker"]
