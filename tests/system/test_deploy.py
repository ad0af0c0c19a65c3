"""The manifests' own command lines run, with `sim` for vLLM, and on loopback."""

import re
import subprocess
from pathlib import Path

import httpx2
import kubernetes_validate
import pytest
import yaml

from tests.support.commands import free_ports, worker_metric
from tests.support.servers import Etcd, require
from tests.support.waiting import wait_for

DEPLOY = Path(__file__).parents[2] / "deploy"
KEY = "a secret of sixteen characters"
LONG = {"prompt": "a" * 500, "max_tokens": 2}


def objects(*folders):
    paths = [path for folder in folders for path in sorted((DEPLOY / "kubernetes" / folder).glob("*.yaml"))]
    return [one for path in paths for one in yaml.safe_load_all(path.read_text())]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_manifests_fit_the_kubernetes_schemas():
    manifests = objects("", "unsplit", "split")
    assert len(manifests) == 12
    for manifest in manifests:
        kubernetes_validate.validate(manifest, "1.33", strict=True)


@pytest.fixture
def launch(start, environment, tmp_path, tiny):
    with Etcd(tmp_path / "etcd") as etcd:
        values = {"MODEL": tiny.folder, "POD_IP": "127.0.0.1", "ETCD_ENDPOINTS": f"127.0.0.1:{etcd.port}"}

        def launch(arguments, variables):
            """Returns the ports that stand in for the declared ones."""
            first = free_ports(3)
            ports = {declared: first + number for number, declared in enumerate((8000, 9100, 9200))}
            given = {name: values.get(name, value or KEY) for name, value in variables.items() if name != "HF_TOKEN"}
            environment.update(given)
            line = "\0".join(arguments).replace("out=vllm", "out=sim").replace("0.0.0.0", "127.0.0.1")
            line = re.sub(r"\b(8000|9100|9200)\b", lambda port: str(ports[int(port[0])]), line)
            line = re.sub(r"\$\((\w+)\)|\$\{(MODEL)[^}]*\}", lambda name: (values | given)[name[1] or name[2]], line)
            start(*line.split("\0"), *(["--model-name", tiny.folder] if "out=sim" in line else [])).ready()
            for name in given:
                del environment[name]
            return ports

        yield launch


def post(port, key=KEY):
    headers = {"authorization": f"Bearer {key}"}
    return httpx2.post(f"http://127.0.0.1:{port}/v1/completions", json=LONG, headers=headers, trust_env=False)


@pytest.mark.parametrize("layout", ["unsplit", "split"])
def test_the_kubernetes_command_lines_serve_and_their_probes_answer(launch, layout):
    manifests = objects("", layout)
    settings = next(one["data"] for one in manifests if one["kind"] == "ConfigMap")
    ports = {}
    for pod in (one["spec"]["template"]["spec"] for one in manifests if one["kind"] == "Deployment"):
        (container,) = pod["containers"]
        if arguments := container.get("args"):
            own = ports[arguments[1]] = launch(arguments, settings | {one["name"]: None for one in container["env"]})
            named = {one["name"]: own[one["containerPort"]] for one in container["ports"]}
            for probe in (value["httpGet"] for name, value in container.items() if name.endswith("Probe")):
                url = f"http://127.0.0.1:{named[probe['port']]}{probe['path']}"
                assert httpx2.get(url, trust_env=False).status_code == 200
            assert pod["terminationGracePeriodSeconds"] >= int(arguments[-1].removeprefix("--drain-timeout=")) + 5
    port = ports.pop("in=http")[8000]
    wait_for(lambda: post(port).status_code == 200)
    assert post(port, "another").status_code == 401
    assert [worker_metric(own[9200], "ready") for own in ports.values()] == [1] * (1 + (layout == "split"))

    def planned():
        page = httpx2.get(f"http://127.0.0.1:{port}/metrics", headers={"x-api-key": KEY}, trust_env=False).text
        return set(re.findall(r'^(commutator_planner\w+)\{.*role="(\w+)"\} 1', page, re.MULTILINE))

    wanted = [one["spec"]["metrics"][0]["external"]["metric"] for one in manifests if "metrics" in one.get("spec", {})]
    wait_for(lambda: planned() == {(one["name"], one["selector"]["matchLabels"]["role"]) for one in wanted})


def test_the_compose_command_lines_serve(launch):
    services = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
    stages = re.findall(r"^FROM .* AS (\S+)\n(?:(?!FROM).*\n)*?USER 10001$", (DEPLOY / "Dockerfile").read_text(), re.M)
    assert sorted(stages) == sorted(service["build"]["target"] for service in services.values())
    frontend, _ = (
        launch(services[name]["command"], dict.fromkeys(services[name]["environment"]))
        for name in ("frontend", "worker")
    )
    wait_for(lambda: post(frontend[8000]).status_code == 200)


def test_the_scrape_configuration_is_valid(tmp_path):
    require("promtool", "prometheus")
    config = yaml.safe_load((DEPLOY / "prometheus.yaml").read_text())
    # Debian builds Prometheus without this kind of discovery.
    del config["scrape_configs"][0]["kubernetes_sd_configs"]
    (tmp_path / "config").write_text(yaml.safe_dump(config))
    subprocess.run(["promtool", "check", "config", "--syntax-only", tmp_path / "config"], check=True)
