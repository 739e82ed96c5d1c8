"""Keras picks its back end once, so each has a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("backend", ["jax", "tensorflow", "torch"])
def test_keras_trains_evaluates_and_predicts(backend, tmp_path):
    checks = Path(__file__).with_name("keras_checks.py")
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", f"--basetemp={tmp_path}/tests", checks]
    environment = os.environ | {"KERAS_BACKEND": backend, "KERAS_HOME": str(tmp_path)}
    environment["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
    done = subprocess.run([*command, "-p", "no:cacheprovider"], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stdout + done.stderr
