"""A job as Kubernetes objects or as a Slurm batch script. The spec gives the roles and their sizes.

Kubernetes manifests are written as JSON, which `kubectl` reads as it does YAML, and in which any text is quoted right.
"""

import json
import re
import shlex
from dataclasses import dataclass
from typing import Any, Literal, get_args

from tfdist_rnn.cluster.address import Address
from tfdist_rnn.cluster.launcher.job import NO_GPU, Job
from tfdist_rnn.cluster.spec import Cluster, TaskId
from tfdist_rnn.errors import InputError

Form = Literal["jobset", "jobs", "tfjob", "slurm"]
FORMS = get_args(Form)
_PORT = 2222
_TFJOB_ROLES = {"chief": "Chief", "ps": "PS", "worker": "Worker", "evaluator": "Evaluator"}

Manifest = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Site:
    """What the orchestrator must be told besides the job."""

    name: str
    image: str | None
    volume: str | None  # CLAIM:PATH


def render(form: Form, job: Job, site: Site) -> str:
    if not re.fullmatch(r"[a-z]([a-z0-9-]{0,38}[a-z0-9])?", site.name):
        raise InputError(f"--name must be up to 40 lower-case letters, digits and hyphens; got {site.name!r}.")
    if form == "slurm":
        return _slurm_script(job, site)
    if not site.image:
        raise InputError("A Kubernetes manifest needs --image: a container image in which tfdist_rnn is installed.")
    if site.volume is not None and not re.fullmatch(r"[^:]+:/.*", site.volume):
        raise InputError(f"--volume must be CLAIM:/PATH, a persistent volume claim and its mount; got {site.volume!r}.")
    return json.dumps({"jobset": _jobset, "jobs": _indexed_jobs, "tfjob": _tfjob}[form](job, site), indent=2)


def _pod(job: Job, site: Site, role: str, restart_policy: str | None, hostname: str | None) -> Manifest:
    """`hostname` is a pattern with `{role}` and `{index}`. Without one, the operator sets `TF_CONFIG`."""
    gpus = job.gpus_per_worker if job.cluster.computes(TaskId(role, 0)) else 0
    variables = job.deadlines.variables() | ({"CUDA_VISIBLE_DEVICES": NO_GPU} if gpus == 0 else {})
    env: list[Manifest] = [{"name": name, "value": value} for name, value in variables.items()]
    if hostname:
        pods = {
            task: Address(hostname.format(role=task.role, index=task.number), _PORT) for task in job.cluster.addresses
        }
        config = Cluster(pods).tf_config(TaskId(role, 0))
        config["task"]["index"] = "$(TASK_INDEX)"
        index = {"fieldRef": {"fieldPath": "metadata.annotations['batch.kubernetes.io/job-completion-index']"}}
        env += [{"name": "TASK_INDEX", "valueFrom": index}, {"name": "TF_CONFIG", "value": json.dumps(config)}]
    container: Manifest = {
        "name": "tensorflow",
        "image": site.image,
        # Kubernetes expands $(NAME) and turns $$ into $.
        "command": [re.sub(r"\$(?=[$(])", "$$", word) for word in job.command],
        "env": env,
        "ports": [{"name": "tfjob-port", "containerPort": _PORT}],
    }
    # In a shared process namespace the task is not process 1, which would ignore the backstop's SIGUSR1.
    spec: Manifest = {"containers": [container], "shareProcessNamespace": True, "terminationGracePeriodSeconds": 120}
    if restart_policy:
        spec["restartPolicy"] = restart_policy
    if gpus:
        container["resources"] = {"limits": {"nvidia.com/gpu": gpus}}
    if site.volume:
        claim, _, path = site.volume.partition(":")
        container |= {"volumeMounts": [{"name": "shared", "mountPath": path}], "workingDir": path}
        spec["volumes"] = [{"name": "shared", "persistentVolumeClaim": {"claimName": claim}}]
    return {
        "metadata": {"labels": {"app": site.name}, "annotations": {"sidecar.istio.io/inject": "false"}},
        "spec": spec,
    }


def _indexed(count: int, retries: int, pod: Manifest) -> Manifest:
    return {
        "completionMode": "Indexed",
        "completions": count,
        "parallelism": count,
        "backoffLimit": retries,
        "template": pod,
    }


def _jobset(job: Job, site: Site) -> Manifest:
    replicated = []
    for role, addresses in job.cluster.by_role().items():
        alone = role == "evaluator" or (role == "worker" and job.cluster.has_parameter_servers)
        pod = _pod(job, site, role, "OnFailure" if alone else "Never", f"{site.name}-{{role}}-0-{{index}}.{site.name}")
        spec = _indexed(len(addresses), job.max_restarts if alone else 0, pod)
        replicated.append({"name": role, "replicas": 1, "template": {"spec": spec}})
    return {
        "apiVersion": "jobset.x-k8s.io/v1alpha2",
        "kind": "JobSet",
        "metadata": {"name": site.name},
        "spec": {
            "network": {"enableDNSHostnames": True, "publishNotReadyAddresses": True},
            "failurePolicy": {"maxRestarts": job.max_restarts},
            "replicatedJobs": replicated,
        },
    }


def _indexed_jobs(job: Job, site: Site) -> Manifest:
    service = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": {"app": site.name}}
    items = [{"apiVersion": "v1", "kind": "Service", "metadata": {"name": site.name}, "spec": service}]
    for role, addresses in job.cluster.by_role().items():
        pod = _pod(job, site, role, "OnFailure", f"{site.name}-{{role}}-{{index}}.{site.name}")
        pod["spec"]["subdomain"] = site.name
        spec = _indexed(len(addresses), job.max_restarts * len(addresses), pod)
        items.append(
            {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": f"{site.name}-{role}"}, "spec": spec}
        )
    return {"apiVersion": "v1", "kind": "List", "items": items}


def _tfjob(job: Job, site: Site) -> Manifest:
    replicas = {
        _TFJOB_ROLES[role]: {
            "replicas": len(addresses),
            "restartPolicy": "ExitCode",
            "template": _pod(job, site, role, None, None),
        }
        for role, addresses in job.cluster.by_role().items()
    }
    policy = {"backoffLimit": job.max_restarts * len(job.cluster.addresses), "cleanPodPolicy": "None"}
    spec = {"runPolicy": policy, "tfReplicaSpecs": replicas}
    return {"apiVersion": "kubeflow.org/v1", "kind": "TFJob", "metadata": {"name": site.name}, "spec": spec}


def _slurm_script(job: Job, site: Site) -> str:
    """Each of the spec's hosts becomes one allocated node, and each task one `srun`."""
    cluster = job.cluster
    machines = list(dict.fromkeys(address.machine for address in cluster.addresses.values()))
    node_of = {task: machines.index(address.machine) for task, address in cluster.addresses.items()}
    spare_ports = (
        port for port in range(_PORT, 65536) if all(each.port != port for each in cluster.addresses.values())
    )
    on_nodes = Cluster(
        {
            task: Address(f"${{nodes[{node_of[task]}]}}", each.port or next(spare_ports))
            for task, each in cluster.addresses.items()
        }
    )
    starts, gpus_used = [], [0] * len(machines)
    for task, node in node_of.items():
        gpus = job.gpus_per_worker if cluster.computes(task) else 0
        config = json.dumps(on_nodes.tf_config(task)).replace('"', '\\"')
        variables = [f'"TF_CONFIG={config}"']
        if gpus is not None:
            own = range(gpus_used[node], gpus_used[node] + gpus)
            variables.append(f"CUDA_VISIBLE_DEVICES={','.join(map(str, own)) or NO_GPU}")
            gpus_used[node] += gpus
        starts.append(f"  start {node} {' '.join(variables)}")
    lines = [
        "#!/bin/bash",
        f"#SBATCH --job-name={site.name}",
        f"#SBATCH --nodes={len(machines)}",
        "#SBATCH --exclusive",
    ]
    if any(gpus_used):
        lines.append(f"#SBATCH --gpus-per-node={max(gpus_used)}")
    lines += [
        "#SBATCH --signal=TERM@120",
        *(f"export {name}={value}" for name, value in job.deadlines.variables().items()),
    ]
    script = _SLURM_BODY.format(
        command=shlex.join(job.command),
        restarts=job.max_restarts,
        starts="\n".join(starts),
        leader=list(node_of).index(cluster.leader),
    )
    return "\n".join([*lines, script])


_SLURM_BODY = """\
nodes=($(scontrol show hostnames "$SLURM_JOB_NODELIST"))

start() {{
  local node=${{nodes[$1]}}
  shift
  srun --overlap --nodes=1 --ntasks=1 --nodelist="$node" env "$@" {command} &
  pids+=($!)
}}

for ((attempt = 0; attempt <= {restarts}; attempt++)); do
  pids=()
{starts}
  wait "${{pids[{leader}]}}"
  status=$?
  # A task that is frozen would never leave by itself.
  ((status == 0)) || kill "${{pids[@]}}" 2>/dev/null
  wait
  # 138 is a lost peer, and 137 a killed task. Any other status is final.
  [[ $status == 13[78] ]] || break
done
exit "$status"\
"""
