"""Real processes that start quickly, because they are forked from one that has loaded torch."""

import multiprocessing
import os
import socket
import sys

import torch

from qnorm_cuda.cli import main

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload([__name__, "torch._dynamo"])  # optimisers import the second


def _run(environment, work, arguments):
    os.environ.update(environment)
    torch.set_num_threads(1)
    sys.exit(work(*arguments))


def start(work, *arguments, **environment):
    process = CONTEXT.Process(target=_run, args=(environment, work, arguments), daemon=True)
    process.start()
    return process


def start_ranks(count, work, *arguments):
    """As torchrun would, on loopback."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
    return [
        start(work, *arguments, RANK=str(r), LOCAL_RANK=str(r), WORLD_SIZE=str(count), **shared)
        for r in range(count)
    ]


def exit_codes(*processes):
    for process in processes:
        process.join(300)
        process.kill()
    return [process.exitcode for process in processes]


def command(*words):
    """`qnorm-cuda`, on the CPU."""
    return main([*map(str, words), "--device", "cpu"])
