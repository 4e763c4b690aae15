# docker build -f deploy/Dockerfile -t replica:0.2.0.dev0 .
FROM python:3.11-slim-bookworm

# KubeRay's health checks use wget.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends openmpi-bin wget \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/replica
COPY pyproject.toml README.md LICENSE ./
COPY compiler compiler
COPY transport transport
COPY placer placer
COPY replica replica
COPY jax_plugins jax_plugins
COPY deploy deploy
RUN pip install --no-cache-dir '.[mpi,ray]' 'ray[default]~=2.61.0' \
    && useradd --create-home --uid 1000 replica

# A number, since Kubernetes cannot tell from a name that the user is not root.
USER 1000
WORKDIR /home/replica
CMD ["replica", "--help"]
