"""The Helm chart, as the real helm renders it."""

import subprocess

import pytest

from harness.chart import CHART, container, render
from harness.programs import require_program
from harness.server import GRAFT

# Every value that LoRAX's chart has.
LORAX_VALUES = {
    "deployment": {
        "replicas": 3,
        "updateStrategy": {"type": "Recreate"},
        "image": {"repository": "example.test/graft", "tag": "7"},
        "args": [
            {"name": "--model-id", "value": "org/model"},
            {"name": "--max-batch-total-tokens", "value": "4096"},
            {"name": "--eager-prefill", "value": "false"},
            {"name": "--compile", "value": ""},
        ],
        "env": [{"name": "HUGGING_FACE_HUB_TOKEN", "value": ""}],
        "resources": {"limits": {"nvidia.com/gpu": "2"}, "requests": {"nvidia.com/gpu": "2"}},
        "livenessProbe": {"httpGet": {"path": "/health", "port": "http"}, "failureThreshold": 240},
        "readinessProbe": {"httpGet": {"path": "/health", "port": "http"}, "initialDelaySeconds": 5},
        "nodeSelector": {"pool": "gpu"},
        "tolerations": [{"key": "gpu", "operator": "Exists"}],
        "affinity": {"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": []}},
        "priorityClassName": "urgent",
        "additionalLabels": {"team": "a"},
        "additionalPodLabels": {"team": "b"},
        "additionalAnnotations": {"owner": "c"},
        "additionalPodAnnotations": {"owner": "d"},
    },
    "service": {"name": "llm", "serviceType": "NodePort", "port": 81, "additionalLabels": {"team": "e"}},
}


def data_volume(objects):
    volumes = objects["Deployment"]["spec"]["template"]["spec"]["volumes"]
    return next(each for each in volumes if each["name"] == "data")


def test_it_passes_lint():
    subprocess.run([require_program("helm"), "lint", "--strict", CHART], check=True)


def test_every_value_of_lorax_has_its_effect():
    objects, given = render(LORAX_VALUES), LORAX_VALUES["deployment"]
    deployment, service, server = objects["Deployment"], objects["Service"], container(objects)
    pod = deployment["spec"]["template"]

    # An upgrade in place needs LoRAX's name and selector.
    assert deployment["metadata"]["name"] == "lorax-prod"
    assert deployment["spec"]["selector"]["matchLabels"] == {"app": "lorax-prod"}
    assert service["spec"]["selector"] == {"app": "lorax-prod"}
    assert pod["metadata"]["labels"]["app"] == "lorax-prod"
    assert service["metadata"]["labels"]["app.kubernetes.io/name"] == "lorax-prod"

    assert (deployment["spec"]["replicas"], deployment["spec"]["strategy"]) == (3, {"type": "Recreate"})
    for field in ("nodeSelector", "tolerations", "affinity", "priorityClassName"):
        assert pod["spec"][field] == given[field]
    assert [each["metadata"]["labels"]["team"] for each in (deployment, pod, service)] == ["a", "b", "e"]
    assert [each["metadata"]["annotations"]["owner"] for each in (deployment, pod)] == ["c", "d"]
    assert (server["image"], server["resources"]) == ("example.test/graft:7", given["resources"])
    assert server["env"] == [{"name": "PORT", "value": "8000"}, *given["env"]]
    assert server["args"][-3:] == ["--eager-prefill", "false", "--compile"]
    for probe in ("livenessProbe", "readinessProbe"):
        assert given[probe].items() <= server[probe].items()
    assert (service["metadata"]["name"], service["spec"]["type"]) == ("llm", "NodePort")
    assert service["spec"]["ports"] == [{"name": "http", "port": 81, "targetPort": "http"}]


def test_the_launcher_takes_the_arguments_however_yaml_types_them(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "model.safetensors").touch()
    typed = {
        "--model-id": str(tmp_path),
        "--max-batch-total-tokens": 2_000_000,
        "--memory-wiggle-room": 0.5,
        "--prefix-caching": False,
        "--speculative-tokens": 0,
        "--json-output": None,
    }
    args = LORAX_VALUES["deployment"]["args"] + [
        {"name": name, "value": each} for name, each in typed.items()
    ]
    server = container(render({"deployment": {"args": args, "env": [{"name": "MAX_BEST_OF", "value": 3}]}}))
    environment = {each["name"]: each["value"] for each in server["env"]}
    subprocess.run([GRAFT, *server["args"], "--download-only"], env=environment, check=True)


def test_a_tag_of_digits_needs_no_quotes():
    assert container(render({"deployment": {"image": {"tag": 20261225}}}))["image"] == "graft:20261225"


def test_the_defaults_probe_drain_and_limit_disruptions():
    objects = render({})
    server, pod = container(objects), objects["Deployment"]["spec"]["template"]["spec"]
    assert set(objects) == {"Deployment", "Service", "PodDisruptionBudget"}
    paths = [server[f"{kind}Probe"]["httpGet"]["path"] for kind in ("startup", "liveness", "readiness")]
    assert paths == ["/health", "/health", "/ready"]
    _, delay = server["lifecycle"]["preStop"]["exec"]["command"]
    assert pod["terminationGracePeriodSeconds"] > int(delay) + 90
    assert objects["PodDisruptionBudget"]["spec"]["maxUnavailable"] == 1
    assert objects["PodDisruptionBudget"]["spec"]["selector"] == objects["Deployment"]["spec"]["selector"]
    assert data_volume(objects) == {"name": "data", "emptyDir": {}}


def test_a_probe_keeps_one_kind_of_check():
    probes = {"livenessProbe": {"tcpSocket": {"port": "http"}}, "readinessProbe": {"periodSeconds": 1}}
    server = container(render({"deployment": probes}))
    assert "httpGet" not in server["livenessProbe"]
    assert server["readinessProbe"]["httpGet"]["path"] == "/ready"
    assert server["readinessProbe"]["periodSeconds"] == 1


def test_the_optional_parts():
    secret = {"name": "keys", "key": "api"}
    from_secret = {"name": "API_KEY", "valueFrom": {"secretKeyRef": secret}}
    no_gpu = {"nvidia.com/gpu": None}
    objects = render(
        {
            "deployment": {"env": [from_secret], "resources": {"limits": no_gpu, "requests": no_gpu}},
            "cache": {"claim": {"create": True, "accessModes": ["ReadWriteOnce"]}},
            "disruptionBudget": {"minAvailable": "50%"},
            "autoscaling": {"enabled": True, "maxReplicas": 9},
            "metrics": {"annotations": True, "serviceMonitor": {"enabled": True, "apiKeySecret": secret}},
        }
    )
    deployment, monitor = objects["Deployment"], objects["ServiceMonitor"]["spec"]
    assert from_secret in container(objects)["env"]
    assert container(objects)["resources"] == {"limits": {}, "requests": {}}

    claim = objects["PersistentVolumeClaim"]["metadata"]["name"]
    assert data_volume(objects)["persistentVolumeClaim"] == {"claimName": claim}
    assert deployment["spec"]["strategy"]["rollingUpdate"]["maxSurge"] == 0

    budget = objects["PodDisruptionBudget"]["spec"]
    assert budget["minAvailable"] == "50%" and "maxUnavailable" not in budget

    autoscaler = objects["HorizontalPodAutoscaler"]["spec"]
    assert autoscaler["scaleTargetRef"]["name"] == deployment["metadata"]["name"]
    assert autoscaler["maxReplicas"] == 9
    assert "replicas" not in deployment["spec"]

    assert deployment["spec"]["template"]["metadata"]["annotations"]["prometheus.io/port"] == "8000"
    assert monitor["selector"]["matchLabels"].items() <= objects["Service"]["metadata"]["labels"].items()
    assert monitor["endpoints"][0]["authorization"] == {"credentials": secret}


def test_an_existing_claim_is_mounted_and_not_made():
    objects = render({"cache": {"existingClaim": "weights"}})
    assert data_volume(objects)["persistentVolumeClaim"] == {"claimName": "weights"}
    assert "PersistentVolumeClaim" not in objects


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"cache": {"existingClaim": "weights", "claim": {"create": True}}}, "both set"),
        ({"deployment": {"args": [{"name": "--port", "value": "80"}]}}, "service.port"),
        ({"deployment": {"env": [{"name": "PORT", "value": 80}]}}, "service.port"),
        ({"deployment": {"args": ["--model-id", "org/model"]}}, "deployment.args"),
    ],
)
def test_values_that_cannot_work_are_refused(values, cause):
    with pytest.raises(AssertionError, match=cause):
        render(values)
