"""Trains a small network on whichever cluster it is started on. Run again, it resumes.

python deploy/train.py --ray 4                  as a Ray driver or job
mpirun -n 4 replica launch deploy/train.py      or under srun
python deploy/train.py                          with REPLICA_ADDRESS and REPLICA_KEYS set
"""

import argparse

import numpy as np

import replica


def loss(params, x, y, mask):
    error = np.tanh(x @ params["w"]) @ params["v"] - y
    return np.sum(mask * error**2)


def step(params, batch, mask):
    value, grads = replica.psum(replica.value_and_grad(loss)(params, *batch, mask))
    rows = replica.psum(np.sum(mask, dtype=np.float32))
    return replica.tree_map(lambda p, g: p - 0.05 / rows * g, params, grads), value / rows


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ray", metavar="REPLICAS", type=int, help="run on Ray")
    parser.add_argument("--checkpoint", metavar="DIR")
    arguments = parser.parse_args()

    random = np.random.default_rng(0)
    x = random.standard_normal((4096, 16), np.float32)
    data = replica.Dataset((x, np.sin(x[:, 0]) + x[:, 1]), batch_size=128, epochs=5, shuffle=0)
    params = {"w": random.standard_normal((16, 32), np.float32) / 4, "v": np.zeros(32, np.float32)}
    with replica.ray_cluster(arguments.ray) if arguments.ray else replica.connect() as client:
        print(f"{client.replicas} replicas on", *sorted({d.host for d in client.devices}))
        params, losses = client.run_steps(step, params, data, checkpoint=arguments.checkpoint)
    print(f"loss {losses[0, 0]:.3f} -> {losses[-1, 0]:.3f}")


if __name__ == "__main__":
    main()
