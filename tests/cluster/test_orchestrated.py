"""Tasks that have only `TF_CONFIG`, as under Kubernetes: each must end by itself, with the right status."""

import contextlib
import json
import re
import signal
import socket

import pytest

from tests.cluster.scripts import user_script
from tests.support.clusters import (
    SCRIPTS,
    SPECS,
    assert_same_checkpoint,
    dead_proxy,
    has_checkpoint,
    orchestrated,
    running,
    tiny_run,
    write_spec,
)
from tfdist_rnn.checkpoint.store import Store
from tfdist_rnn.cluster.health.liveness import answering_probes
from tfdist_rnn.cluster.launcher.job import with_free_ports
from tfdist_rnn.cluster.spec import read_spec

SCRIPT = SCRIPTS / "user_script.py"
TRAIN = ("-m", "tfdist_rnn.train", "--model_dir=run")
IMPATIENT = {"TFDIST_RNN_PEER_TIMEOUT": "6"}


@pytest.mark.parametrize(
    ("spec", "trainers"), [("local_workers2", ["worker:0", "worker:1"]), ("local_ps1_workers1", ["chief:0"])]
)
def test_a_users_script_runs_in_every_role_and_matches_one_device(tmp_path, spec, trainers):
    with dead_proxy() as proxy, orchestrated(tmp_path, SPECS / f"{spec}.json", SCRIPT, "run", **proxy) as tasks:
        user_script.train(tmp_path / "alone")
        for task in tasks.values():
            task.ends_with(0)
    assert [name for name, task in tasks.items() if "reached step 30" in task.stdout] == trainers
    assert sum(task.stderr.count("run any code") for task in tasks.values()) == 1
    assert not any("Traceback" in task.stderr for task in tasks.values())
    assert_same_checkpoint(tmp_path / "run", tmp_path / "alone")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spec", "victim", "survivor"),
    [("local_workers2", "worker:1", "worker:0"), ("local_ps1_workers1", "ps:0", "chief:0")],
)
def test_a_users_script_that_loses_a_peer_names_it_and_exits_138(tmp_path, spec, victim, survivor):
    with orchestrated(tmp_path, SPECS / f"{spec}.json", SCRIPT, "run", "endless", **IMPATIENT) as tasks:
        tasks[survivor].until(lambda: has_checkpoint(tmp_path / "run"))
        tasks.pop(victim).process.kill()
        for task in tasks.values():
            task.ends_with(138)
    assert re.search(rf"^error: .*{victim} \(localhost:", tasks[survivor].stderr, re.MULTILINE)


@pytest.mark.slow
@pytest.mark.parametrize("lingering", ["leader", "others"])
def test_a_worker_may_go_on_long_after_its_peers_have_left(tmp_path, lingering):
    with orchestrated(tmp_path, SPECS / "local_workers2.json", SCRIPT, "run", lingering, **IMPATIENT) as tasks:
        for task in tasks.values():
            task.ends_with(0)
            assert "reached step 30" in task.stdout


@pytest.mark.parametrize(
    ("spec", "missing"),
    [
        ("local_workers2", "worker:1"),
        pytest.param("local_workers2", "worker:0", marks=pytest.mark.slow),
        pytest.param("local_ps1_workers1", "ps:0", marks=pytest.mark.slow),
    ],
)
def test_a_missing_task_is_named(tmp_path, spec, missing):
    arguments = [*TRAIN, *tiny_run(tmp_path), "--startup_timeout=5"]
    with orchestrated(tmp_path, SPECS / f"{spec}.json", *arguments, without=[missing]) as tasks:
        for task in tasks.values():
            task.ends_with(138)
            assert re.search(rf"{missing} \(localhost:\d+\) did not come up", task.stderr)
            assert "Traceback" not in task.stderr


@pytest.mark.slow
def test_a_worker_that_dies_as_the_others_connect_is_named(tmp_path):
    with contextlib.ExitStack() as stack:
        cluster = with_free_ports(read_spec(str(SPECS / "local_workers2.json")), stack)
        first, second = cluster.addresses
        script = "import tfdist_rnn; tfdist_rnn.create_strategy(peer_timeout=2)"
        with answering_probes(cluster.addresses[second]):  # It greets, and never joins.
            config = json.dumps(cluster.tf_config(first))
            task = stack.enter_context(running(tmp_path / "first", "-c", script, TF_CONFIG=config))
            task.until(lambda: "Waiting for 1/2 tasks" in task.stderr)
        task.ends_with(-signal.SIGUSR1)
        assert "worker:1 (localhost:" in task.stderr


@pytest.mark.slow
def test_a_busy_port_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        address = f"localhost:{busy.getsockname()[1]}"
        spec = write_spec(tmp_path, worker=[address, "localhost:0"])
        with orchestrated(tmp_path, spec, *TRAIN, *tiny_run(tmp_path), without=["worker:1"]) as tasks:
            tasks["worker:0"].ends_with(138)
    assert f"worker:0 cannot listen on {address}" in tasks["worker:0"].stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spec", "victim", "number"),
    [
        ("local_ps1_workers1", "worker:0", signal.SIGSTOP),
        ("local_ps1_workers1", "ps:0", signal.SIGSTOP),
        ("local_ps1_workers1", "chief:0", signal.SIGKILL),
        ("local_workers2", "worker:0", signal.SIGSTOP),
        ("local_workers2", "worker:1", signal.SIGKILL),
    ],
)
def test_a_lost_task_is_named_and_the_rest_exit_138(tmp_path, spec, victim, number):
    flags = tiny_run(tmp_path, steps=10**6, checkpoint_every=20)
    with orchestrated(tmp_path, SPECS / f"{spec}.json", *TRAIN, *flags, **IMPATIENT) as tasks:
        lost = tasks.pop(victim)
        lost.until(lambda: has_checkpoint(tmp_path / "run"))
        lost.process.send_signal(number)
        for task in tasks.values():
            task.ends_with(138)
            assert "Traceback" not in task.stderr
    assert f"{victim} (localhost:" in next(iter(tasks.values())).stderr


@pytest.mark.slow
def test_a_worker_that_freezes_while_the_coordinator_traces(tmp_path):
    """TensorFlow then blocks while it holds Python's interpreter lock, so no thread of the coordinator can act."""
    with orchestrated(tmp_path, SPECS / "local_ps1_workers1.json", SCRIPT, "run", "before", **IMPATIENT) as tasks:
        chief = tasks["chief:0"]
        chief.until(lambda: "ready" in chief.stdout)
        tasks["worker:0"].process.send_signal(signal.SIGSTOP)
        (tmp_path / "go").touch()
        assert chief.process.wait(90) in (138, -signal.SIGUSR1)  # A shell or a container reports both as 138.
        assert "worker:0 (localhost:" in chief.stderr
        tasks["ps:0"].ends_with(138)


@pytest.mark.slow
def test_sigterm_to_every_task_lets_the_coordinator_save(tmp_path):
    flags = tiny_run(tmp_path, steps=10**6)
    with orchestrated(tmp_path, SPECS / "local_ps1_workers2.json", *TRAIN, *flags) as tasks:
        tasks["chief:0"].until(lambda: "step 10/" in tasks["chief:0"].stderr)
        for task in tasks.values():
            task.process.terminate()
        for task in tasks.values():
            task.ends_with(143)
    checkpoint = Store(tmp_path / "run").read_latest()
    assert set(checkpoint.state["cursor"]) == {checkpoint.step}
    assert f"at step {checkpoint.step} and saved" in tasks["chief:0"].stderr
