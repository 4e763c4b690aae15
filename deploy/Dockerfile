# docker build -f deploy/Dockerfile -t replica:0.1.0 .
FROM python:3.11-slim-bookworm

# KubeRay's health checks use wget.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends openmpi-bin wget \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/replica
COPY pyproject.toml README.md ./
COPY compiler compiler
COPY transport transport
COPY placer placer
COPY replica replica
COPY deploy deploy
RUN pip install --no-cache-dir '.[mpi,ray]' 'ray[default]' && useradd --create-home replica

USER replica
WORKDIR /home/replica
CMD ["replica", "--help"]
