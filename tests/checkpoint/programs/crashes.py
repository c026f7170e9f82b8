"""Kills a saving process at random moments, or fills its disk. The last good step must load every time."""

import argparse
import errno
import itertools
import os
import random
import shutil
import time
from pathlib import Path

import tensorstore  # noqa: F401 - imported once, for all the forks
import torch

from flaxbridge.checkpoint import load_checkpoint, save_checkpoint
from flaxbridge.checkpoint.store import buckets, steps
from tests.checkpoint import servers
from tests.checkpoint.programs import FORK, run


def state(version, size=2**18):
    weight = torch.arange(size) + version
    return {"version": version, "weight": weight, "tied": weight, "small": torch.full((3,), version)}


def save_forever(root, saved, begun):
    """Every other save overwrites a step, and every third runs in the background."""
    for version in itertools.count(saved.value + 1):
        begun.release()
        pending = save_checkpoint(
            state(version), root, version // 2, keep=1, overwrite=True, wait=version % 3 > 0
        )
        if pending is not None:
            pending.wait()
        saved.value = version


def check(root, saved):
    loaded = load_checkpoint(root, framework="torch")
    assert loaded["version"] in (saved.value, saved.value + 1), (loaded["version"], saved.value)
    assert all(
        torch.equal(loaded[name], state(loaded["version"])[name]) for name in ("weight", "tied", "small")
    )
    saved.value = loaded["version"]


def check_and_count(root, saved, interrupted):
    check(root, saved)
    interrupted.value += any(entry.name.startswith(".saving-") for entry in steps.absolute(root).iterdir())


def kill(root, times, seed):
    rng, (saved, interrupted) = random.Random(seed), (FORK.Value("q", 0, lock=False) for _ in range(2))
    run((save_checkpoint, state(0), root, 0))
    for _ in range(times):
        begun = FORK.Semaphore(0)
        process = FORK.Process(target=save_forever, args=(root, saved, begun))
        process.start()
        # The first save shows how long one takes on this machine, and the kill comes within the next two.
        assert begun.acquire(timeout=60)
        start = time.perf_counter()
        assert begun.acquire(timeout=60)
        time.sleep(rng.uniform(0, 2 * (time.perf_counter() - start)))
        process.kill()
        process.join()
        run((check_and_count, root, saved, interrupted))
    count = interrupted.value
    assert count, "no kill came during a save"
    print(f"{times} of {times} kills left the last good step loadable; {count} came while writing.")


def fill(root, times, seed):
    """`root` must be on a small file system of its own, which this fills."""
    assert shutil.disk_usage(root).total <= 2**26, f"{root} is on a large file system"
    rng, saved, ballast = random.Random(seed), FORK.Value("q", 0, lock=False), root / "ballast"
    save_checkpoint(state(0), root, 0)
    needed = shutil.disk_usage(root).used
    for attempt in range(times):
        # Half of the attempts lack only the last few blocks, so that the small files fail too.
        room = needed - 4096 * rng.randrange(1, 10) if attempt % 2 else rng.randrange(needed - 4096)
        ballast.write_bytes(bytes(shutil.disk_usage(root).free - room))
        try:
            save_checkpoint(state(1), root, rng.randrange(2), keep=1, overwrite=True)
        except OSError as error:
            assert error.errno == errno.ENOSPC, error
        else:
            raise AssertionError("the disk was not full")
        ballast.unlink()
        check(root, saved)
        assert (saved.value, os.listdir(root)) == (0, ["0"])
    print(f"{times} of {times} saves to a full disk raised OSError and left the last good step loadable.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trouble", choices=["kill", "fill"])
    parser.add_argument("root", help="a folder, or s3 for a server that this starts")
    parser.add_argument("--times", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)
    trouble = {"kill": kill, "fill": fill}[options.trouble]
    if options.root == "s3":
        import s3fs  # noqa: F401 - likewise

        # Each save then clears up after the last kill, as it would a day later, and may be killed at that too.
        buckets._ABANDONED_SECONDS = 0
        with servers.running("s3", relayed=False):
            trouble(f"s3://{servers.BUCKET}/run", options.times, options.seed)
    else:
        trouble(Path(options.root), options.times, options.seed)
