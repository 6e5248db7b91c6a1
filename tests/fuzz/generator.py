"""Draws the program that belongs to a seed."""

import random

import torch

from tests.fuzz import ops
from tests.fuzz.draft import Draft
from tests.fuzz.program import Settings
from tests.fuzz.steps import WEIGHTS, effects, gemms


def _steps_of(module):
    return {step: weight for step, weight in WEIGHTS.items() if step.__module__ == module.__name__}


def _add(draft, steps, midway=False):
    while not draft.take(*draft.rng.choices(list(steps), steps.values()), midway):
        pass


def _settings(rng):
    raced = rng.random() < 0.65
    choices = [rng.randrange(60) for _ in range(3)]
    if raced and rng.random() < 0.35:
        choices[rng.randrange(3)] = None
    # Symbolic sizes take several times as long to compile.
    (dynamic,) = rng.choices([None, "marked", "all"], [90, 8, 2])
    return Settings(
        tuple(choices),
        raced=raced,
        max_autotune=raced and rng.random() < 0.6,
        emulate_casts=rng.random() < 0.08,
        reorder=rng.random() < 0.7,
        dynamic=dynamic,
        low_memory=rng.random() < 0.5,
    )


def draw(seed):
    """A GEMM, and then a few steps of any kind. An effect may then be put between ops that we would like to fuse."""
    rng = random.Random(seed)
    (dtype,) = rng.choices([torch.bfloat16, torch.float16, torch.float32], [65, 28, 7])
    (purpose,) = rng.choices(["inference", "training", "special values"], [75, 15, 10])
    draft = Draft(rng, _settings(rng), dtype, purpose == "training", purpose == "special values")
    torch.manual_seed(0)
    with ops.recording():
        _add(draft, _steps_of(gemms))
        for _ in range(rng.randint(1, 5)):
            _add(draft, WEIGHTS)
        if rng.random() < 0.4:
            _add(draft, _steps_of(effects), midway=True)
    return draft.finish()
