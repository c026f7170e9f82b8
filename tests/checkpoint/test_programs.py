import os
import pathlib
import subprocess
import sys

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

from flaxbridge.checkpoint import load_checkpoint
from tests.checkpoint.programs.several_processes import WHOLE


def run(program, *arguments):
    flags = "--xla_backend_optimization_level=0"
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    environment |= {
        "JAX_PLATFORMS": "cpu",
        "CUDA_VISIBLE_DEVICES": "",
        "XLA_FLAGS": flags,
        "OMP_NUM_THREADS": "1",
    }
    command = [sys.executable, "-m", f"tests.checkpoint.programs.{program}", *arguments]
    root = pathlib.Path(__file__).parents[2]
    result = subprocess.run(command, env=environment, cwd=root, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.slow
def test_kills_leave_the_last_good_step(tmp_path):
    assert "8 of 8 kills" in run("crashes", "kill", tmp_path, "--times", "8")


@pytest.mark.slow
def test_kills_leave_the_last_good_step_in_s3():
    assert "8 of 8 kills" in run("crashes", "kill", "s3", "--times", "8")


@pytest.mark.slow
def test_dtensors_cross_between_numbers_of_ranks_and_jax(tmp_path):
    run("ranks", tmp_path)


@pytest.mark.slow
def test_training_resumed_in_a_new_process_matches_an_unbroken_run(tmp_path):
    run("resumed", tmp_path)


@pytest.mark.slow
def test_a_save_from_two_processes_loads_there_here_and_in_plain_orbax(tmp_path):
    run("several_processes", tmp_path)
    assert os.listdir(tmp_path / "run") == ["2"]
    loaded, plain = (
        load_checkpoint(tmp_path / "run"),
        ocp.StandardCheckpointer().restore(tmp_path / "run" / "2"),
    )
    for offset, name in enumerate(["tied", "grid", "replicated", "in the second", "tensor", "host"]):
        assert np.array_equal(loaded[name], WHOLE + offset) and np.array_equal(plain[name], WHOLE + offset)
    assert loaded["rows"] is loaded["tied"]
    assert jax.random.key_data(loaded["keys"]).ravel().tolist() == list(range(8))
    assert loaded["values"] == {"epoch": 3, "tags": {"a", "b"}}
    stored = sum(file.stat().st_size for file in (tmp_path / "run").rglob("values/*"))
    assert stored == 6 * WHOLE.nbytes
