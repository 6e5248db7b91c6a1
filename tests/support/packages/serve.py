"""Runs a package on the emulated driver, in a process that cannot import this project.

    python serve.py DRIVER PACKAGE CALLS RESULTS

For each call, RESULTS has its outputs or its error's text, and its launches.
"""

import ctypes
import os
import sys
import tempfile

import torch

STREAM = 0x5EED


def main(driver_path, package, calls, results_path):
    sys.modules["cutlass_backend"] = None
    assert not torch.cuda.is_available()  # torch remembers this, and never meets the emulated driver
    driver = ctypes.CDLL(driver_path, ctypes.RTLD_GLOBAL)
    driver.take_launches.restype = ctypes.c_char_p
    driver.set_current_stream(ctypes.c_void_p(STREAM))
    model, results = torch._inductor.aoti_load_package(package), []
    for arguments in torch.load(calls):
        with tempfile.TemporaryFile("w+") as errors:  # a package prints the cause of its failure
            os.dup2(errors.fileno(), 2)
            try:
                outcome = model(*arguments)
            except RuntimeError as error:
                errors.seek(0)
                outcome = f"{errors.read()} {error}"
            os.dup2(1, 2)
        results.append((outcome, [line.split() for line in driver.take_launches().decode().splitlines()]))
    torch.save(results, results_path)


if __name__ == "__main__":
    main(*sys.argv[1:])
