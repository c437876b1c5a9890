"""The process of one row: `python -m benchmarks.child CORES JOB ANSWER`."""

import json
import os
import pickle
import sys
import traceback
from pathlib import Path


def main(cores: int, job: Path, answer: Path) -> None:
    # Before any library is imported, as each sizes its thread pools by the cores that it sees then.
    if cores:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    try:
        import torch

        from .timing import measure

        make, setup, seconds = pickle.loads(job.read_bytes())
        torch.set_num_threads(min(torch.get_num_threads(), setup.threads))
        torch.get_device_module(setup.device).set_device(setup.device)
        work = make(setup)
        answer.write_text(json.dumps(measure(work, seconds, setup.device)))
    except Exception as error:
        traceback.print_exc()
        answer.write_text(" ".join(f"{type(error).__name__}: {error}".split())[:200])
        os._exit(1)
    os._exit(0)  # with no teardown, in which a loader that is stopped mid-epoch may hang


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]), Path(sys.argv[3]))
