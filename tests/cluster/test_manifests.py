"""The printed jobs, read as Kubernetes reads them and run by bash against a stand-in for Slurm."""

import json
import os
import re
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.clusters import AWKWARD_WORDS, SCRIPTS, SPECS, write_spec
from tests.support.common import child_environment, command
from tfdist_rnn.cluster.spec import parse_tf_config

HOSTS = SPECS / "hosts_ps2_workers3.json"


def printed(form, *arguments, spec=HOSTS):
    result = command("launch", f"--cluster_spec={spec}", f"--print={form}", "--name=job", "--image=im", *arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout


def expanded(text, **variables):
    """Kubernetes's rule for `command` and `env`: $$ is $, and $(NAME) is a variable if there is one."""
    return re.sub(r"\$\$|\$\(([^)]*)\)", lambda m: "$" if m[0] == "$$" else variables.get(m[1], m[0]), text)


def pods(form, *arguments):
    """Each role's count and pod, and the pattern of the DNS names that Kubernetes gives them."""
    manifest = json.loads(printed(form, *arguments))
    if form == "tfjob":
        roles = manifest["spec"]["tfReplicaSpecs"]
        return {role.lower(): (each["replicas"], each["template"]["spec"], None) for role, each in roles.items()}
    if form == "jobset":
        name = manifest["metadata"]["name"]
        jobs = {f"{name}-{each['name']}-0": each["template"]["spec"] for each in manifest["spec"]["replicatedJobs"]}
    else:
        service, *items = manifest["items"]
        name, jobs = service["metadata"]["name"], {each["metadata"]["name"]: each["spec"] for each in items}
        assert {each["template"]["spec"]["subdomain"] for each in jobs.values()} == {name}
    return {
        job.split("-")[1]: (each["completions"], each["template"]["spec"], f"{job}-{{}}.{name}:2222")
        for job, each in jobs.items()
    }


@pytest.mark.parametrize("form", ["jobset", "jobs", "tfjob"])
def test_kubernetes_pods(form):
    found = pods(form, "--gpus_per_worker=4", "--volume=claim:/data", "--", "my.py", *AWKWARD_WORDS)
    assert {role: each[0] for role, each in found.items()} == {"chief": 1, "ps": 2, "worker": 3}
    for role, (count, pod, hostname) in found.items():
        (container,) = pod["containers"]
        assert [expanded(word, date="wrong") for word in container["command"]] == ["python", "my.py", *AWKWARD_WORDS]
        assert container.get("resources") == ({"limits": {"nvidia.com/gpu": 4}} if role == "worker" else None)
        assert (container["name"], container["workingDir"]) == ("tensorflow", "/data")
        variables = {each["name"]: each.get("value") for each in container["env"]}
        for index in range(count if hostname else 0):
            cluster, task = parse_tf_config(expanded(variables["TF_CONFIG"], TASK_INDEX=str(index)))
            assert (task, str(cluster.addresses[task])) == ((role, index), hostname.format(index))
        assert ("TF_CONFIG" in variables) == (form != "tfjob")


@given(st.lists(st.text("$()A\"'\\ "), max_size=4))
def test_any_words_survive_kubernetes(words):
    (container,) = pods("jobs", "--", "run", *words)["chief"][1]["containers"]
    assert [expanded(word, A="wrong") for word in container["command"]] == ["run", *words]


def test_the_slurm_script_starts_every_task_and_again_after_a_lost_peer(tmp_path):
    stand_ins = {
        "scontrol": "printf 'n1\\nn2\\n'",
        "srun": 'while [ "${1#--}" != "$1" ]; do case $1 in --nodelist=*) export NODE=${1#*=};; esac; shift; done\n'
        'exec "$@"',
    }
    for name, body in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    spec = write_spec(tmp_path, worker=["a:7", "b:7", "b:8"])
    script = printed("slurm", "--gpus_per_worker=2", "--", SCRIPTS / "stand_in.py", *AWKWARD_WORDS, spec=spec)
    assert {"#SBATCH --nodes=2", "#SBATCH --gpus-per-node=4"} <= set(script.splitlines())
    acts = json.dumps({"worker:0": [138, 0], "worker:1": ["wait", 0]})
    variables = child_environment(PATH=f"{tmp_path}:{os.environ['PATH']}", ACTS=acts, TASKS="3")
    subprocess.run(["bash", "-c", script], env=variables, cwd=tmp_path, check=True, timeout=120)
    for index, place in enumerate([("n1", "0,1"), ("n2", "0,1"), ("n2", "2,3")]):
        report = json.loads((tmp_path / f"worker:{index}.1.json").read_text())
        assert report["arguments"] == AWKWARD_WORDS
        assert report["config"]["cluster"] == {"worker": ["n1:7", "n2:7", "n2:8"]}
        assert (report["variables"]["NODE"], report["variables"]["CUDA_VISIBLE_DEVICES"]) == place


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "--image"),
        (["--image=im", "--name=A\n#SBATCH"], "--name"),
        (["--image=im", "--volume=claim"], "--volume"),
        (["--image=im", "--", "--unit=3"], "Did you mean --units"),
    ],
)
def test_refusals(arguments, message):
    result = command("launch", f"--cluster_spec={HOSTS}", "--print=jobset", *arguments)
    assert (result.returncode, result.stdout) == (1, "")
    assert message in result.stderr
