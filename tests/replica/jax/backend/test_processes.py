"""Whole scripts: how the backend is chosen, and what Ctrl-C, a lost worker and an exit do."""

import os
import signal
import subprocess
import sys
import textwrap

import jax_devices
import pytest
from by_hand import Commands

from replica.machine import usable_cores

pytestmark = pytest.mark.slow

PRELUDE = """
import os, signal, sys, time
import jax, jax.numpy as jnp, numpy as np

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with none

def sharded(x):
    return jax.device_put(x, jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "d"), jax.P("d")))

@jax.jit
def endless(x):
    return jax.lax.while_loop(lambda x: x.sum() >= 0, lambda x: jnp.abs(jnp.sin(x)), x)
"""


def start(script, platforms="replica", **environment):
    return subprocess.Popen(
        [sys.executable, "-c", PRELUDE + textwrap.dedent(script)],
        env={**os.environ, "JAX_PLATFORMS": platforms, **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    try:
        out, err = process.communicate(timeout=120)
    finally:
        process.kill()
    assert (process.returncode, err) == (0, ""), err
    return out.splitlines()


def output(script, platforms="replica", **environment):
    return finish(start(script, platforms, **environment))


def test_a_script_that_did_not_ask_loads_nothing_of_replica(tmp_path):
    (tmp_path / "transport.py").touch()  # which importing replica would refuse
    script = f"""
        sys.path.insert(0, {str(tmp_path)!r})
        print(jnp.ones(3).sum(), len(jax.devices()), "replica" in sys.modules)
        print("jax_plugins.replica" in sys.modules)
    """
    assert output(script, "cpu") == ["3.0 1 False", "True"]


def test_a_script_that_sets_the_platform_to_cpu_still_gets_what_was_asked_for():
    script = """
        os.environ["JAX_PLATFORMS"] = "cpu"
        jax.config.update("jax_platforms", "cpu")
        print(jnp.arange(4).sum(), jax.default_backend(), len(jax.devices()))
        print("replica.client.core" in sys.modules)  # no workers are needed
        import replica.jax
        print(replica.jax.stats().runs_in_process > 0)
    """
    assert output(script) == [f"6 cpu {usable_cores()}", "False", "True"]


def test_install_chooses_the_backend_but_only_before_jax_has():
    script = """
        import replica.jax
        replica.jax.install()
        print(jnp.arange(4).sum(), len(jax.devices()), replica.jax.stats().compiled > 0)
        replica.jax.install()
        import jax.extend
        jax.extend.backend.clear_backends()
        jax.config.update("jax_num_cpu_devices", 5)
        try:
            jax.devices()
        except RuntimeError as error:
            print("has started with 7 device(s)" in str(error))
    """
    flags = "--xla_force_host_platform_device_count=7"
    assert output(script, "cpu", XLA_FLAGS=flags) == ["6 7 True", "True"]
    late = """
        import replica, replica.jax
        jax.devices()
        try:
            replica.jax.install()
        except replica.FailedPreconditionError as error:
            print(error)
    """
    assert "before JAX first computes" in output(late, "cpu")[0]


ON_A_CLIENT = f"""
    sys.path.append({os.path.dirname(jax_devices.__file__)!r})
    import jax_devices, replica
    with {{client}} as client:
        print(jax_devices.run(client))
"""


def test_the_devices_may_be_those_of_a_simulated_cluster(tmp_path):
    (topology := tmp_path / "topology.toml").write_text("hosts = 1\ndevices_per_host = 3")
    script = ON_A_CLIENT.format(client=f"replica.simulated_cluster({str(topology)!r})")
    assert output(script, "cpu") == [jax_devices.EXPECTED]


def test_the_devices_may_be_those_of_a_cluster_on_other_hosts(tmp_path):
    with Commands(tmp_path) as commands:
        commands.serve("--replicas", 3)
        for host in "aab":
            commands.worker(host)
        client = f"replica.connect({commands.address!r}, keys={str(commands.keys)!r})"
        assert output(ON_A_CLIENT.format(client=client), "cpu") == [jax_devices.EXPECTED]


@pytest.mark.parametrize("place", ["jnp.asarray", "sharded"])
def test_calls_return_before_the_work_ends_and_the_process_still_exits(place):
    script = f"""
        x = endless({place}(np.ones(4, "f")))
        y = (x + 1) * 2
        print(x.is_ready(), y.is_ready(), jnp.zeros(2).shape)
    """
    assert output(script, JAX_NUM_CPU_DEVICES="2") == ["False False (2,)"]


@pytest.mark.parametrize("place", ["jnp.asarray", "sharded"])
def test_ctrl_c_stops_a_loop_that_has_run_away_and_jax_goes_on(place, request):
    process = start(
        f"""
        for wait in jax.block_until_ready, np.asarray:
            for _ in range(20):  # so that it passes for quick, and is not queued
                endless({place}(np.full(4, -1, "f"))).block_until_ready()
            for _ in range(2):
                x = {place}(np.ones(4, "f"))
                try:
                    print("waiting", flush=True)
                    wait(endless(x))
                except KeyboardInterrupt:
                    print(float(x.sum()), flush=True)
                jax.clear_caches()
                endless(-x).block_until_ready()
        """,
        JAX_NUM_CPU_DEVICES="2",
    )
    request.addfinalizer(process.kill)
    for _ in range(4):
        assert process.stdout.readline() == "waiting\n"
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(0.2)
        process.send_signal(signal.SIGINT)
        assert process.stdout.readline() == "4.0\n", finish(process)
    assert finish(process) == []


def test_ctrl_c_lets_the_queued_steps_end_so_that_the_state_can_be_saved():
    script = """
        @jax.jit(donate_argnums=0)
        def step(x):
            return x + (jax.lax.fori_loop(0, 500_000, lambda _, y: jnp.sin(y), x[0]) < 2)

        state = step(jnp.zeros(2)).block_until_ready()
        try:
            for _ in range(30):
                state = step(state)
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            print(state)
    """
    assert output(script) == ["[31. 31.]"]


def test_a_lost_worker_is_an_error_for_its_arrays_and_new_ones_work():
    script = """
        import logging, replica, replica.jax
        logging.disable()
        replica.jax.install(client := replica.local_cluster(2))
        held = (sharded(np.ones(4, "f")) + 1).block_until_ready()
        rate = jnp.asarray(2.0)  # whose buffer JAX lends to the next call
        (held * rate).block_until_ready()
        running = endless(held)
        os.kill(client.devices[1].pid, signal.SIGKILL)
        for use in running.block_until_ready, lambda: float(held.sum()), lambda: np.asarray(held):
            try:
                use()
            except jax.errors.JaxRuntimeError as error:
                print(str(error).partition(":")[0], "replica 1" in str(error))
        print((sharded(np.ones(4, "f")) * rate).sum())
    """
    assert output(script, "cpu") == ["UNAVAILABLE True"] * 3 + ["8.0"]


def test_a_handler_that_runs_after_the_workers_have_gone_at_exit_gets_an_error():
    script = """
        import atexit, weakref
        x = sharded(np.ones(4, "f")) + 1

        @atexit.register
        def report():
            weakref.finalize._exitfunc()  # which closes clients, in case it is due only later
            try:
                x.sum().block_until_ready()
            except jax.errors.JaxRuntimeError as error:
                print(error, jnp.ones(2).sum())
    """
    assert output(script, JAX_NUM_CPU_DEVICES="2") == [
        "FAILED_PRECONDITION: the client is closed 2.0"
    ]


def test_a_forked_child_can_compute_in_process():
    script = """
        import signal, warnings
        warnings.simplefilter("ignore")
        total = jax.jit(lambda x: jnp.sin(x).round().sum())
        x = jnp.ones(1 << 20)
        print(total(x), flush=True)
        queued = jax.lax.fori_loop(0, 1 << 24, lambda _, n: (n * 5 + 1) % 1024, 7)
        if (child := os.fork()) == 0:
            signal.alarm(60)
            print(total(x), queued, flush=True)
            os._exit(0)
        os.waitpid(child, 0)
    """
    assert output(script) == ["1.048576e+06", "1.048576e+06 7"]  # the generator's period is 1024


def test_jaxs_persistent_cache_serves_a_second_process(tmp_path):
    script = """
        hits = []
        jax.monitoring.register_event_listener(lambda name, **_: hits.append("cache_hits" in name))
        print(jax.jit(lambda x: (x * 3).sum())(np.arange(4.0)), sum(hits))
    """
    cache = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    assert [output(script, **cache) for _ in range(2)] == [["18.0 0"], ["18.0 1"]]


def test_each_worker_holds_its_share_of_a_model_and_the_script_none():
    script = """
        import psutil
        processes = [psutil.Process()]
        step = jax.jit(lambda layers: [x + 1 for x in layers], donate_argnums=0)
        step.lower([sharded(np.ones(1 << 22, "f"))] * 16).compile().memory_analysis()  # waits
        processes += processes[0].children()
        before = [process.memory_info().rss for process in processes]
        model = [sharded(np.ones(1 << 22, "f")) for _ in range(16)]
        model = jax.block_until_ready(step(step(model)))
        print(*(process.memory_info().rss - old >> 20 for process, old in zip(processes, before)))
    """
    [line] = output(script, JAX_NUM_CPU_DEVICES="4")
    own, *workers = map(int, line.split())
    assert own < 32
    assert len(workers) == 4
    assert all(60 <= mebibytes <= 80 for mebibytes in workers), workers


def test_a_program_may_be_asked_about_forked_with_or_left_before_its_code_exists(tmp_path):
    script = """
        import warnings
        warnings.simplefilter("ignore")  # about the fork
        x = np.linspace(0, 1, 99, dtype=np.float32)
        compile = lambda f: jax.jit(f).lower(x).compile()
        print(compile(jnp.sin).memory_analysis().generated_code_size_in_bytes > 500)
        cosine = compile(jnp.cos)
        if not os.fork():
            os._exit(not np.allclose(cosine(x), np.cos(x)))
        print(os.wait()[1])
        tables = np.arange(60 * 2000, dtype=np.float32).reshape(60, 2000)
        looked_up = jax.jit(lambda n: sum(jnp.asarray(table)[n] for table in tables))(7)
        print(looked_up == tables[:, 7].sum())
        compile(jnp.tan)
    """
    assert output(script, REPLICA_CACHE_DIR=str(tmp_path)) == ["True", "0", "True"]
    assert any(b"jit_tan" in path.read_bytes() for path in tmp_path.glob("programs/*"))
