"""A training process that kills itself. It is a module of its own so that a fork server can import it."""

import os
import random
import signal
import threading
from itertools import count

import torch
from support import train


def train_until_killed(data, run, seed, settings):
    """Odd seeds die within the writing of a file, and even ones at a random moment after a step."""
    rng, save = random.Random(seed), torch.save
    saves, steps = count(rng.randint(1, 6), -1), count(rng.randint(0, 2), -1)

    def die():
        os.kill(os.getpid(), signal.SIGKILL)

    def dying_save(content, file):
        if not next(saves):
            file.write(b"PK half a file")
            file.flush()
            die()
        save(content, file)

    def arm(_row):
        if not next(steps):
            threading.Timer(rng.uniform(0, 0.03), die).start()

    torch.save = dying_save if seed % 2 else save
    train(data, run, *settings, loggers=[] if seed % 2 else [arm])
