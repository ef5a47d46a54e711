"""Calls on several devices and processes. These need subprocesses, since JAX fixes devices at start-up."""

import os
import socket
import subprocess
import sys

import pytest
from support import ROOT

pytestmark = [pytest.mark.long, pytest.mark.no_xla_optimizations]


def start_checks(device_count, *arguments):
    environment = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(device_count)}
    command = [sys.executable, "-m", "support.sharded_checks", *map(str, arguments)]
    return subprocess.Popen(
        command, cwd=ROOT / "tests", env=os.environ | environment, stderr=subprocess.PIPE, text=True
    )


def wait_for_success(*processes):
    try:
        for process in processes:
            stderr = process.communicate(timeout=900)[1]
            assert process.returncode == 0, stderr
    finally:
        for process in processes:
            process.kill()


@pytest.mark.parametrize("check_name", ["gram_product", "response", "fit", "fitted_q", "worst_case"])
def test_sharded_call_is_correct_on_four_devices(check_name):
    wait_for_success(start_checks(4, check_name))


def test_sharded_calls_are_correct_in_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    check_names = "gram_product,response,fit,fitted_q"
    wait_for_success(*(start_checks(1, check_names, port, process_index) for process_index in range(2)))
