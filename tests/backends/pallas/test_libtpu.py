"""The real TPU compiler accepts every listed operator. It runs only in a process that has no network.

PANTILE_LIBTPU_PYTHON=path/to/its/own/environment/bin/python pytest -m libtpu tests/backends/pallas
"""

import json
import os
import subprocess
from unittest import mock

import pytest
from tests.backends.pallas import libtpu_child
from tests.backends.pallas.calls import LISTED

from pantile.targets import TPUS

ISOLATED = ["timeout", "150", "unshare", "-n"]
SETTINGS = {"JAX_PLATFORMS": "cpu", "TPU_SKIP_MDS_QUERY": "1"}


def compiled(*arguments):
    """The child's reports."""
    python = os.environ.get("PANTILE_LIBTPU_PYTHON")
    if not python:
        pytest.skip("PANTILE_LIBTPU_PYTHON does not name an environment with libtpu")
    try:
        subprocess.run([*ISOLATED, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("libtpu must not see a network, and `unshare -n` fails here")
    command = [*ISOLATED, python, libtpu_child.__file__, *arguments]
    child = subprocess.run(command, env=os.environ | SETTINGS, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr[-2000:]
    reports = [json.loads(line) for line in child.stdout.splitlines() if line.startswith("{")]
    assert reports
    return reports


@pytest.mark.libtpu
@pytest.mark.parametrize("target", TPUS)
@pytest.mark.parametrize("name", LISTED)
def test_an_operator_and_its_gradients_compile_at_realistic_sizes(name, target):
    assert [report for report in compiled(target, "realistic", name) if not report.get("kernels")] == []


@pytest.mark.libtpu
@pytest.mark.parametrize("target", TPUS)
def test_each_part_of_the_subset_compiles(target):
    assert [report for report in compiled(target, "kernels") if not report.get("kernels")] == []


@pytest.mark.parametrize(
    ("interfaces", "settings", "goes_on"),
    [
        (["lo"], SETTINGS, True),
        (["lo", "eth0"], SETTINGS, False),
        ([], SETTINGS, False),
        (["lo"], {"JAX_PLATFORMS": "cpu"}, False),
        (["lo"], {**SETTINGS, "JAX_PLATFORMS": "tpu"}, False),
    ],
)
def test_the_child_goes_on_only_when_it_is_isolated(monkeypatch, interfaces, settings, goes_on):
    work = mock.Mock()
    monkeypatch.setattr(libtpu_child, "compile_all", work)
    monkeypatch.setattr(libtpu_child.socket, "if_nameindex", lambda: list(enumerate(interfaces, 1)))
    with mock.patch.dict(os.environ, settings, clear=True):
        if goes_on:
            libtpu_child.main("tpu_v5e", "kernels")
        else:
            with pytest.raises(SystemExit, match="refusing to load libtpu"):
                libtpu_child.main("tpu_v5e", "kernels")
    assert work.called == goes_on


@pytest.mark.parametrize("failure", [FileNotFoundError(), subprocess.CalledProcessError(1, "unshare")])
def test_no_child_is_started_if_unshare_fails(monkeypatch, failure):
    run = mock.Mock(side_effect=failure)
    monkeypatch.setenv("PANTILE_LIBTPU_PYTHON", "python")
    monkeypatch.setattr(subprocess, "run", run)
    with pytest.raises(pytest.skip.Exception, match="unshare"):
        compiled("tpu_v5e", "kernels")
    assert [call.args[0] for call in run.call_args_list] == [[*ISOLATED, "true"]]
