"""The first line of each benchmark that uses PyTorch."""

import torch

import cuda_ipc_cache as cic
import driver


def print_heading() -> None:
    """Says whether the figures are the simulator's or a GPU's."""
    info = cic.driver_info()
    label = "SIMULATED" if driver.is_simulated() else f"real, {info.devices[0].name}"
    print(f"driver {info.version}: {label}; PyTorch {torch.__version__}")
