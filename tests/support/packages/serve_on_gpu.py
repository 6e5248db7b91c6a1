"""Runs a package in several ways, in a process that cannot import this project.

    python serve_on_gpu.py PACKAGE INPUTS RESULTS

RESULTS maps each way to an output for each input, and "kernels" to the names in a profile of each call.
"""

import sys

import torch


def profiled(model, x):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        model(x)
        torch.cuda.synchronize()
    return [event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]


def on_a_side_stream(model, x):
    """The input is filled late. A kernel on any other stream would run at once, and read NaN."""
    late, stream = torch.full_like(x, torch.nan), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)
        y = model(late.copy_(x))
    stream.synchronize()
    return y


def in_a_cuda_graph(model, x):
    """The input is filled after the capture."""
    static, graph = torch.zeros_like(x), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = model(static)
    graph.replay()
    static.copy_(x)
    graph.replay()
    return y.clone()


def unaligned(x):
    return x.new_empty(x.numel() + 1)[1:].view_as(x).copy_(x)


def main(package, inputs_path, results_path):
    sys.modules["cutlass_backend"] = None
    inputs, model = torch.load(inputs_path), torch._inductor.aoti_load_package(package)
    capturable = torch._inductor.aoti_load_package(package, run_single_threaded=True)
    for each in (model, capturable):
        each(inputs[0])  # loads the kernels. The other sizes are first met during a capture
    results = {
        "cuda graph": [in_a_cuda_graph(capturable, x) for x in inputs],
        "plain": [model(x) for x in inputs],
        "side stream": [on_a_side_stream(model, x) for x in inputs],
        "unaligned": [model(unaligned(x)) for x in inputs],
        "kernels": [profiled(model, x) for x in inputs],
    }
    torch.save(results, results_path)


if __name__ == "__main__":
    main(*sys.argv[1:])
