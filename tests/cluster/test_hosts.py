"""Three hosts, each a network namespace with a real sshd, joined by a switch that is a fourth.

Nothing listens on this machine's own network. It needs root, openssh-server and iproute2.
"""

import contextlib
import json
import os
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support.clusters import (
    AWKWARD_WORDS,
    SCRIPTS,
    Launched,
    assert_same_checkpoint,
    has_checkpoint,
    running,
    tiny_run,
    train_here,
    write_spec,
)
from tests.support.common import wait_until

HOSTS = ["10.77.0.1", "10.77.0.2", "10.77.0.3"]
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        os.geteuid() != 0 or not all(map(shutil.which, ["sshd", "ssh", "ip", "unshare", "nsenter"])),
        reason="needs root, openssh-server and iproute2",
    ),
]


class Network:
    def __init__(self, directory, stack):
        self._directory, self._stack = directory, stack
        key = directory / "key"
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
        client = ["ssh", "-F", "none", "-i", str(key), "-o", "StrictHostKeyChecking=accept-new"]
        self._ssh = shlex.join([*client, "-o", f"UserKnownHostsFile={directory / 'known_hosts'}"])
        (directory / "sshd_config").write_text(
            f"HostKey {key}\nAuthorizedKeysFile {key}.pub\nStrictModes no\nPidFile none\nPasswordAuthentication no\n"
            "SetEnv CUDA_VISIBLE_DEVICES=-1\n"
        )
        sshd = shlex.join([shutil.which("sshd"), "-D", "-f", str(directory / "sshd_config")])
        self._switch = self._namespace("exec sleep 3600")
        self._ip(self._switch, "link add hub type bridge", "addr add 10.77.0.254/24 dev hub", "link set hub up")
        for index, address in enumerate(HOSTS):
            host = self._namespace(f"mount -t tmpfs none /run && mkdir /run/sshd && exec {sshd}")
            cable = f"link add port{index} type veth peer name eth0 netns {host}"
            self._ip(self._switch, cable, f"link set port{index} master hub up")
            self._ip(host, f"addr add {address}/24 dev eth0", "link set eth0 up", "link set lo up")
            wait_until(lambda host=host: ":0016 " in Path(f"/proc/{host}/net/tcp").read_text(), timeout=30)

    def _namespace(self, script):
        process = self._stack.enter_context(subprocess.Popen(["unshare", "--net", "--mount", "sh", "-c", script]))
        self._stack.callback(process.kill)
        own = Path("/proc/self/ns/net").readlink()
        wait_until(lambda: Path(f"/proc/{process.pid}/ns/net").readlink() != own, process)
        return process.pid

    def _ip(self, pid, *commands):
        for command in commands:
            subprocess.run(["nsenter", f"--target={pid}", "--net", "ip", *command.split()], check=True)

    def set_link(self, index, state):
        self._ip(self._switch, f"link set port{index} {state}")

    def launch(self, spec, *arguments):
        """From the switch, so that every task starts through ssh."""
        enter = ["nsenter", f"--target={self._switch}", "--net", sys.executable, "-m", "tfdist_rnn.launch"]
        flags = [f"--cluster_spec={spec}", "--log_dir=logs", "--ssh", f"--ssh_command={self._ssh}"]
        become = ["-c", "import os, sys; os.execvp(sys.argv[1], sys.argv[1:])"]
        return running(self._directory / "launch", *become, *enter, *flags, *arguments, kind=Launched)


@pytest.fixture
def network(tmp_path):
    with contextlib.ExitStack() as stack:
        yield Network(tmp_path, stack)


def test_words_arrive_unchanged(tmp_path, network):
    spec = write_spec(tmp_path, worker=[f"{host}:2222" for host in HOSTS])
    with network.launch(spec, "--", SCRIPTS / "stand_in.py", *AWKWARD_WORDS) as job:
        job.ends_with(0)
    reports = [json.loads((tmp_path / f"worker:{index}.0.json").read_text()) for index in range(3)]
    assert [report["arguments"] for report in reports] == [AWKWARD_WORDS] * 3
    assert [report["variables"]["SSH_CONNECTION"].split()[2] for report in reports] == HOSTS


@pytest.mark.parametrize("strategy", ["multi_worker", "parameter_server"])
def test_a_run_finishes_although_a_link_is_cut(tmp_path, network, strategy):
    first, *others = (f"{host}:2222" for host in HOSTS)
    if strategy == "multi_worker":
        spec, rate = write_spec(tmp_path, worker=[first, *others]), 0.1
    else:
        spec, rate = write_spec(tmp_path, chief=[first], ps=[f"{HOSTS[0]}:2223"], worker=others), 0
    flags = tiny_run(tmp_path, steps=300, checkpoint_every=20, learning_rate=rate)
    with network.launch(spec, "--peer_timeout=8", "--", *flags, "--model_dir=run") as job:
        job.until(lambda: has_checkpoint(tmp_path / "run"))
        network.set_link(2, "down")
        job.until(lambda: "Restarting" in job.stderr)
        time.sleep(20)  # Long enough to use up every restart, if the launcher did not wait for the host.
        network.set_link(2, "up")
        job.ends_with(0)
    assert HOSTS[2] in next(line for line in job.stderr.splitlines() if "did not answer" in line or "error" in line)
    assert_same_checkpoint(tmp_path / "run", train_here(tmp_path / "alone", flags))
