"""Random-walk Metropolis for a straight-line fit, with one chain on each replica.

python examples/mcmc_chains.py
"""

import numpy as np

import replica
from replica import random

NOISE, DRAWS, WARM_UP = 0.5, 40_000, 2_000

rng = np.random.default_rng(0)
x = rng.uniform(-2, 2, 200)
y = 1.5 * x - 0.7 + rng.normal(0, NOISE, 200)


def log_density(line):
    return -0.5 * np.sum((line[0] * x + line[1] - y) ** 2) / NOISE**2


def step(state, batch, mask):
    key, moving, accepting = random.split(state["key"], 3)
    line = state["line"]
    proposal = line + 0.05 * random.normal(random.per_replica(moving), (2,), np.float64)
    threshold = np.log(random.uniform(random.per_replica(accepting), dtype=np.float64))
    line = np.where(threshold < log_density(proposal) - log_density(line), proposal, line)
    return {"key": key, "line": line}, line


def sample(client):
    """Slope and intercept, by draw and chain. The chains start far apart."""
    starts = np.random.default_rng(1).normal(0, 3, (client.replicas, 2))
    state = {"key": random.key(0), "line": replica.PerReplica(starts)}
    _, draws = client.run_steps(step, state, WARM_UP + DRAWS)
    return draws[WARM_UP:]


def r_hat(draws):
    """Gelman and Rubin's statistic, which nears 1 as the chains come to agree."""
    within, between = draws.var(axis=0, ddof=1).mean(axis=0), draws.mean(axis=0).var(axis=0, ddof=1)
    return np.sqrt(1 - 1 / len(draws) + between / within)


if __name__ == "__main__":
    with replica.local_cluster(4) as client:
        draws = sample(client)
    for name, values, r in zip(["slope", "intercept"], draws.T, r_hat(draws)):
        print(f"{name} {values.mean():.3f} +- {values.std():.3f}, R-hat {r:.3f}")
