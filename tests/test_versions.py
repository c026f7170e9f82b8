"""pyproject.toml, the checks at run time and the workflow's oldest job agree on each library's oldest release."""

import os
import re
import subprocess
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

import flaxbridge as fb
from flaxbridge.base import versions
from flaxbridge.kernels import nvidia
from tests.models.catalogue import ARCHITECTURES

ROOT = Path(__file__).parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
REQUIRED = [Requirement(line) for line in PROJECT["dependencies"]]
EXTRAS = [Requirement(line) for lines in PROJECT["optional-dependencies"].values() for line in lines]


def floors(requirements, operators=(">=",)):
    return {(r.name, s.version) for r in requirements for s in r.specifier if s.operator in operators}


def test_every_dependency_has_one_floor():
    found = floors(REQUIRED + EXTRAS, (">=", "~="))
    assert sorted(name for name, _ in found) == sorted({r.name for r in REQUIRED + EXTRAS})


def test_the_checked_floors_are_the_declared_ones():
    assert dict(floors(REQUIRED), jaxlib=versions.OLDEST["jax"]) == versions.REQUIRED
    assert versions.OPTIONAL.items() <= floors(EXTRAS)
    assert versions.release(versions.OLDEST["triton"]) == nvidia._OLDEST_TRITON


def test_the_docs_give_each_floor():
    page = (ROOT / "docs/installation.md").read_text().partition("## Oldest releases")[2].partition("##")[0]
    assert dict(re.findall(r"([a-z-]+) (\d[\d.]*)", page)) == versions.OLDEST


def test_the_oldest_job_installs_the_floors(tmp_path):
    (workflow,) = (ROOT / ".github/workflows").iterdir()
    arguments = re.search(r'name: oldest,.*make: "(.*)"', workflow.read_text())[1].split()
    command = ["make", "--dry-run", *arguments, f"VENV={tmp_path}"]
    # A make that runs this test hands its own variables down.
    plan = subprocess.check_output(command, cwd=ROOT, env={"PATH": os.environ["PATH"]}, text=True)
    assert set(re.findall(r"([a-z0-9-]+)==([\d.]+)", plan)) == floors(REQUIRED + EXTRAS)
    assert f">{tmp_path}/floors.txt" in plan and f"pip install -c {tmp_path}/floors.txt" in plan


@pytest.mark.parametrize("name", versions.REQUIRED)
def test_an_older_release_is_refused_with_the_fix(name, monkeypatch):
    versions.require(name)
    monkeypatch.setattr(versions.load(name), "__version__", None, raising=False)
    monkeypatch.setattr(metadata, "version", lambda _: "0.0.9")
    with pytest.raises(ImportError, match=rf"0\.0\.9.*pip install '{name}>={versions.OLDEST[name]}'"):
        versions.require(name)


def test_flax_modules_refuse_an_older_flax(monkeypatch):
    monkeypatch.setattr("flax.__version__", "0.12.7")
    with pytest.raises(ImportError, match=r"flax>=0\.12\.8"):
        versions.require_nnx()


@pytest.mark.parametrize("release", ["4.57.6", "5.0.0", "5.3.0"])
def test_generate_refuses_an_older_transformers(release, monkeypatch):
    model = ARCHITECTURES["llama"].build()
    monkeypatch.setattr("transformers.__version__", release)
    with pytest.raises(ImportError, match=r"pip install 'transformers>=5\.4'"):
        fb.generate(model, torch.tensor([[3, 4]]), max_new_tokens=2)
