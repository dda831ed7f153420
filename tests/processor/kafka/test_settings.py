import subprocess
import sys

import pytest

from f3 import F3Error
from f3.processor.kafka import clients
from f3.processor.settings import load_settings
from tests.support.processes import free_port


def test_flags_beat_variables_and_variables_beat_the_file(tmp_path, monkeypatch):
    path = tmp_path / "client.properties"
    lines = ["# From the console", "bootstrap.servers=file:1", "", " sasl.username = me ", "sasl.password=a#b=$c\\"]
    path.write_text("\r\n".join([*lines, "client.id=file"]), encoding="utf-8-sig")
    monkeypatch.setenv("F3_KAFKA_CONFIG", str(path))
    monkeypatch.setenv("F3_KAFKA__CLIENT_ID", "123")
    assert load_settings().kafka_properties() == {
        "bootstrap.servers": "file:1",
        "sasl.username": "me",
        "sasl.password": "a#b=$c\\",
        "client.id": "123",
    }
    monkeypatch.setenv("F3_BOOTSTRAP_SERVERS", "variable:1")
    assert load_settings(bootstrap_servers=None).kafka_properties()["bootstrap.servers"] == "variable:1"
    assert load_settings(bootstrap_servers="flag:1").kafka_properties()["bootstrap.servers"] == "flag:1"


@pytest.mark.parametrize("secret", ["hunter2", "12345", '{"a": 1}', "null", "[1]"])
def test_a_secret_passes_through_as_it_is_and_is_never_shown(monkeypatch, secret):
    monkeypatch.setenv("F3_KAFKA__SASL_PASSWORD", secret)
    monkeypatch.setenv("F3_SCHEMA_REGISTRY__BASIC_AUTH_USER_INFO", secret)
    settings = load_settings()
    assert settings.kafka_properties()["sasl.password"] == secret
    assert settings.schema_registry_properties() == {"basic.auth.user.info": secret}
    assert secret not in repr(settings)


def test_a_bad_file_is_named_without_its_contents(tmp_path):
    path = tmp_path / "client.properties"
    with pytest.raises(F3Error, match=r"client\.properties: No such file"):
        load_settings(kafka_config=path).kafka_properties()
    path.write_text("sasl.username=me\nsasl.password hunter2\n")
    with pytest.raises(F3Error, match="line 2") as raised:
        load_settings(kafka_config=path).kafka_properties()
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    "name_and_value",
    [
        ("acks", "1"),
        ("topic.request.required.acks", "1"),
        ("enable.idempotence", "false"),
        ("isolation.level", "read_uncommitted"),
        ("enable.auto.commit", "true"),
        ("partitioner", "consistent"),
        ("group.id", "mine"),
        ("no.such.setting", "1"),
    ],
)
def test_a_setting_that_is_unknown_or_would_break_a_guarantee_is_refused(name_and_value):
    settings = load_settings(bootstrap_servers=f"127.0.0.1:{free_port()}", kafka=dict([name_and_value]))
    with pytest.raises(F3Error, match=name_and_value[0]):
        clients.consumer(settings)


def test_an_unreachable_broker_is_named_in_one_line(offline_cli):
    address = f"127.0.0.1:{free_port()}"
    env = {"F3_CONNECT_TIMEOUT_SECONDS": 0.5, "F3_KAFKA__ACKS": "all"}
    [line] = offline_cli.run("tail", "m", "--bootstrap-servers", address, code=1, env=env).stderr.splitlines()
    assert line.startswith(f"f3: cannot reach Kafka at {address}") and "Connection refused" in line


def test_a_bad_namespace_is_refused_in_one_line(offline_cli):
    [line] = offline_cli.run("tail", "m", "--namespace", "a.b", code=1).stderr.splitlines()
    assert "namespace" in line and "letters" in line


def test_help_loads_nothing_slow():
    slow = {"numba", "numpy", "pyarrow", "confluent_kafka", "pydantic_settings"}
    program = f"import sys, f3.cli; f3.cli.build_app(); print(sorted({slow} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
