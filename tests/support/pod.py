"""A pod's containers as plain processes, each with the manifest's command, user and mounts.

Like a container, each has a read-only root that holds only the image and its volumes. Call it from
an @isolated test, since the ports are the manifest's.
"""

import os
import re
import shlex
import signal
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import yaml

from support.servers import PATIENCE_S, Gateway, Process, wait_for

DEPLOY = Path(__file__).parents[2] / "deploy"
FOLDER = DEPLOY / "kubernetes"
KUSTOMIZATION = yaml.safe_load((FOLDER / "kustomization.yaml").read_text())
MANIFESTS = [
    manifest
    for name in KUSTOMIZATION["resources"]
    for manifest in yaml.safe_load_all((FOLDER / name).read_text())
]
CONFIG_MAPS = {each["name"]: each["files"] for each in KUSTOMIZATION["configMapGenerator"]}


def manifest(kind, name="dogear"):
    (found,) = (m for m in MANIFESTS if (m["kind"], m["metadata"]["name"]) == (kind, name))
    return found


def instruction(word):
    """The rest of the container file's one line that starts so."""
    text = (DEPLOY / "Containerfile").read_text().replace("\\\n", "")
    (rest,) = re.findall(rf"(?m)^{word} (.*)", text)
    return rest


class Container(Process):
    def __init__(self, image, command, user, mounts, variables, log_path):
        """`image` is where `meson install` has put dogear, and `mounts` are bwrap's options."""
        sandbox = ["bwrap", "--unshare-user", "--uid", user, "--gid", user, "--die-with-parent"]
        sandbox += ["--ro-bind", "/usr", "/usr", "--ro-bind", image / "usr/local", "/usr/local"]
        for path in Path("/").glob("lib*"):
            sandbox += ["--ro-bind", path, path]
        sandbox += ["--bind", "/proc", "/proc", "--ro-bind", "/sys", "/sys", "--dev", "/dev"]
        sandbox += [*mounts, "--remount-ro", "/", "--chdir", "/", "--clearenv"]
        variables = variables | dict(word.split("=") for word in shlex.split(instruction("ENV")))
        for name, value in (variables | {"PATH": "/usr/local/bin:/usr/bin"}).items():
            sandbox += ["--setenv", name, value]
        super().__init__([*sandbox, *command], log_path)

    def signal(self, number):
        pid = self.process.pid
        with suppress(FileNotFoundError, ProcessLookupError):
            for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
                os.kill(int(child), number)

    def stop(self):
        self.signal(signal.SIGTERM)
        self.process.wait(PATIENCE_S)
        super().stop()


class Client(Gateway):
    """Of a gateway that is not its own process."""

    def __init__(self, port):
        url = f"http://127.0.0.1:{port}"
        self.http = httpx.Client(base_url=url, timeout=PATIENCE_S, trust_env=False, verify=False)

    def answers(self, path):
        with suppress(httpx.ConnectError):
            return self.http.get(path).status_code == 200
        return False


class Pod(ExitStack):
    """Leaving the block stops it as a kubelet does: the gateway, then each sidecar."""

    def __init__(self, directory, image, claims, variables):
        super().__init__()
        self.directory, self.image, self.variables = directory, image, variables
        self.spec = manifest("DaemonSet")["spec"]["template"]["spec"]
        self.volumes = {
            each["name"]: self.make_volume(each, claims) for each in self.spec["volumes"]
        }
        (self.gateway_spec,) = self.spec["containers"]
        self.client = Client(self.gateway_spec["ports"][0]["containerPort"])
        self.callback(self.client.http.close)
        self.containers = {}

    def make_volume(self, volume, claims):
        claim = volume.get("persistentVolumeClaim")
        path = claims / claim["claimName"] if claim else self.directory / volume["name"]
        path.mkdir(parents=True, exist_ok=True)
        if volume.get("emptyDir", {}).get("medium") == "Memory":
            size = "size=" + volume["emptyDir"]["sizeLimit"].removesuffix("i")
            subprocess.run(["mount", "-t", "tmpfs", "-o", size, "none", path], check=True)
            self.callback(subprocess.run, ["umount", "--lazy", path], check=True)
        path.chmod(0o777)
        for name in CONFIG_MAPS[volume["configMap"]["name"]] if "configMap" in volume else []:
            (path / name).write_bytes((FOLDER / name).read_bytes())
        return path

    def start(self, spec):
        mounts = []
        for mount in spec["volumeMounts"]:
            kind = "--ro-bind" if mount.get("readOnly") else "--bind"
            mounts += [kind, self.volumes[mount["name"]], mount["mountPath"]]
        user = self.spec["securityContext"]["runAsUser"]
        log_path = self.directory / f"{spec['name']}.log"
        container = Container(self.image, spec["command"], user, mounts, self.variables, log_path)
        self.containers[spec["name"]] = container
        self.callback(container.stop)

    def probe(self, name):
        return self.client.answers(self.gateway_spec[name]["httpGet"]["path"])

    def wait_for_probe(self, name):
        def passes():
            for container in self.containers.values():
                assert container.killed or container.process.poll() is None, container.log()
            return self.probe(name)

        wait_for(passes, name)
